name: tb check
description: Fail if a program needs more than its sandbox policy gives, or the policy grew unapproved
inputs:
  command:
    description: The program and its arguments, with a shell's quoting and none of its operators or variables
    required: true
  policy:
    description: The policy file, from the working directory
    default: tb.toml
  working-directory:
    description: Where the policy was learned
    default: .
  mechanism:
    description: Only seccomp, landlock, pledge, capsicum or threadbox
    default: ""
  expect-status:
    description: The program's statuses that count as success besides 0, with commas between
    default: ""
  approval-label:
    description: The label whose adding approves a pull request's growth of the policy
    default: policy-approved
  tb:
    description: A tb that is installed already. Without it, cargo builds one
    default: ""
outputs:
  sarif:
    description: The run's SARIF report
    value: ${{ runner.temp }}/tb-reports/run.sarif
  markdown:
    description: Both checks' Markdown report
    value: ${{ runner.temp }}/tb-reports/report.md
runs:
  using: composite
  steps:
    - name: Build tb
      if: inputs.tb == ''
      shell: bash
      run: cargo install --quiet --locked --path "$GITHUB_ACTION_PATH" --root "$RUNNER_TEMP/tb"
    - name: Check the policy
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        TB: ${{ inputs.tb || format('{0}/tb/bin/tb', runner.temp) }}
        TB_COMMAND: ${{ inputs.command }}
        TB_POLICY: ${{ inputs.policy }}
        TB_MECHANISM: ${{ inputs.mechanism }}
        TB_EXPECT_STATUS: ${{ inputs.expect-status }}
        TB_REPORTS: ${{ runner.temp }}/tb-reports
        TB_BASE: ${{ github.event.pull_request.base.sha }}
        TB_LABEL: ${{ inputs.approval-label }}
        # A label that stays on must not approve what is pushed after it.
        TB_APPROVED: ${{ github.event.action == 'labeled' && github.event.label.name == inputs.approval-label }}
      run: bash "$GITHUB_ACTION_PATH/action/gate.sh"
