#!/usr/bin/env bash
# Checks the policy against that of the revision $TB_BASE, and then a run of the arguments against
# the policy. It exits as `tb check` does. The book's page on CI lists the variables.
set -uo pipefail

tb=${TB:-tb} policy=${TB_POLICY:-tb.toml} reports=${TB_REPORTS:-tb-reports}
summary=$reports/report.md
only=(${TB_MECHANISM:+--as "$TB_MECHANISM"})
mkdir -p "$reports" && : >"$summary" || exit 2

remark() { printf '\n%s\n\n' "$1" | tee -a "$summary"; }

check() {
    local name=$1 status=0
    shift
    : >"$reports/$name.md"
    "$tb" check "${only[@]}" --report "markdown=$reports/$name.md" "$@" || status=$?
    cat "$reports/$name.md" >>"$summary"
    [[ -s $reports/$name.md ]] || remark "tb could not make the $name check; the job's log says why."
    return $((status > 1 ? 2 : status))
}

# This comes first, before the change's own code has run.
against_base() {
    local status=0 before
    before=$TB_BASE:./$(realpath --no-symlinks --relative-to=. -- "$policy")
    git cat-file -e "$TB_BASE^{commit}" 2>/dev/null || git fetch --quiet --depth=1 origin "$TB_BASE" || return 2
    if git cat-file -e "$before" 2>/dev/null; then
        check base --policy="$before" "$policy" || status=$?
    else
        # Otherwise, moving the policy would get any growth through.
        remark "The base revision has no such policy, so all of this one is new."
        status=1
    fi
    if ((status == 0)); then
        return 0
    elif [[ ${TB_APPROVED:-} == true ]]; then
        remark "The change to the policy is approved."
    else
        remark "The change to the policy needs approval: add the label \`${TB_LABEL:-policy-approved}\`, anew if it is there."
        return "$status"
    fi
}

base=0 run=0
[[ -z ${TB_BASE:-} ]] || against_base || base=$?
check run --policy="$policy" --report "sarif=$reports/run.sarif" \
    ${TB_EXPECT_STATUS:+--expect-status "$TB_EXPECT_STATUS"} -- "$@" || run=$?
[[ -z ${GITHUB_STEP_SUMMARY:-} ]] || cat "$summary" >>"$GITHUB_STEP_SUMMARY"
exit $((base > run ? base : run))
