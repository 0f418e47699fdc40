#!/usr/bin/env bash
# Checks the policy against that of the revision $TB_BASE, and then a run of the arguments against
# the policy. It exits as `tb check` does. The book's page on CI lists the variables.
set -uo pipefail

tb=${TB:-tb} policy=${TB_POLICY:-tb.toml} reports=${TB_REPORTS:-tb-reports}
summary=$reports/report.md
only=(${TB_MECHANISM:+--as "$TB_MECHANISM"})
mkdir -p "$reports" && : >"$summary" || exit 2

if (($# == 0)); then
    split() { xargs printf '%s\0' <<<"${TB_COMMAND:-}"; }
    split >/dev/null || exit 2
    mapfile -td '' words < <(split)
    # Taken for an argument, an operator would leave the rest of the command unchecked.
    if [[ ${TB_COMMAND:-} == *$'\n'?* ]] || split | grep -zqE '^[0-9]?[<>|&;]|;$'; then
        echo "The command must be one program and its arguments, on one line; put anything more in sh -c '...'." >&2
        exit 2
    fi
    set -- "${words[@]}"
fi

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

against_base() {
    local status=0 name before
    name=./$(realpath --no-symlinks --relative-to=. -- "$policy")
    before=$TB_BASE:$name
    git cat-file -e "$TB_BASE^{commit}" 2>/dev/null || git fetch --quiet --depth=1 origin "$TB_BASE" || return 2
    if git cat-file -e "$before" 2>/dev/null; then
        check base --policy="$before" "$policy" || status=$?
        # A build step could have put the base's policy back.
        if ((status == 0)) && git cat-file -e "HEAD:$name" 2>/dev/null && ! git show "HEAD:$name" | cmp -s - "$policy"; then
            check base --policy="$before" "HEAD:$name" || status=$?
        fi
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
