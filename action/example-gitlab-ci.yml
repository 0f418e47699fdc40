sandbox-policy:
  image: rust:1.95
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_SUBMODULE_STRATEGY: normal
    TB_BASE: $CI_MERGE_REQUEST_DIFF_BASE_SHA
    # The label names the commit, so that it approves no later one.
    TB_LABEL: policy-approved-$CI_COMMIT_SHORT_SHA
  script:
    - cargo install --locked --path tools/tb
    - make
    - case ",$CI_MERGE_REQUEST_LABELS," in *",$TB_LABEL,"*) export TB_APPROVED=true ;; esac
    - bash tools/tb/action/gate.sh ./app --self-test
  artifacts:
    when: always
    paths: [tb-reports]
