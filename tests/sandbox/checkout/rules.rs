//! `--ro` and `--hide` inside a wider grant.

use crate::script;

#[test]
fn git_commits_while_its_hooks_are_read_only() {
    script(
        r#"git init -q . && echo one >file && echo hook >.git/hooks/pre-push
        hooks=$(tree .git/hooks)
        limen run --rw . --ro .git/hooks -- sh -c '
            echo x >.git/hooks/pre-commit; rm .git/hooks/pre-push; mv .git/hooks .git/old
            mv .git .moved; git add file && git -c user.name=a -c user.email=a@b commit -qm one'
        same "$hooks" "$(tree .git/hooks)"
        same one "$(git log --format=%s)""#,
    );
}

#[test]
fn the_most_specific_path_wins_in_any_order() {
    script(
        r#"mkdir -p a/b/c/d && touch a/b/c/d/seen a/b/c/unseen
        try='for at in . a a/b a/b/c a/b/c/d; do touch $at/new 2>&- && echo $at; done
            ls a/b/c/d/seen a/b/c/unseen 2>&-; :'
        for flags in '--rw . --ro a --rw a/b --hide a/b/c --ro a/b/c/d' \
            "--ro a/b/c/d/ --hide $PWD/a/b/c --rw a/b --ro ./a/b/.. --rw ."; do
            same $'.\na/b\na/b/c/d/seen' "$(limen run $flags -- sh -c "$try")"
        done"#,
    );
}

#[test]
fn a_hidden_name_is_not_listed_under_any_kind_of_grant() {
    script(
        r#"mkdir keys && touch .env keys/one && touch $(seq 3000)
        expected=$(seq 3000 | sort)
        for grant in --ro --rw --overlay; do
            same "$expected" "$(limen run $grant . --hide .env --hide keys -- ls -A)"
        done
        fails 'No such file' limen run --hide /etc/passwd -- cat /etc/passwd"#,
    );
}

#[test]
fn a_rule_on_a_link_holds_for_its_target_and_keeps_the_link() {
    script(
        r#"mkdir real && echo key >real/key && ln -s real hooks && ln -s real/key .env
        before=$(tree .)
        fails 'No such file' limen run --rw . --hide .env -- cat real/key
        for attempt in 'touch real/new' 'rm hooks' 'mv real old' 'ln -sfn /tmp hooks'; do
            fails '' limen run --rw . --ro hooks -- $attempt
        done
        same "$before" "$(tree .)""#,
    );
}

#[test]
fn a_missing_path_that_the_program_could_not_make_is_a_mistake() {
    script(r#"fails "cannot grant 'typo': No such file" limen run --ro typo -- true"#);
}

#[test]
fn the_manifest_of_the_run_is_read_only() {
    script(
        r#"mkdir etc && printf 'version = 1\npaths.rw = ".."\n' >etc/m.toml && ln -s etc/m.toml link
        before=$(tree .)
        limen run --manifest link --rw etc/m.toml -- sh -c '
            echo >>etc/m.toml; cp link copy; mv copy etc/m.toml; rm etc/m.toml link; mv etc old
            ln etc/m.toml twin; rm copy'
        same "$before" "$(tree .)""#,
    );
}

#[test]
fn a_rule_on_a_file_holds_for_its_hard_links() {
    script(
        r#"mkdir -p a/b && echo secret >.env && echo kept >settings
        ln .env a/b/copy && ln .env ../outside && ln settings a/twin
        for grant in --ro --rw --overlay; do
            fails 'No such file' limen run $grant . --hide .env -- cat a/b/copy
        done
        fails 'Permission denied' limen run --rw . --ro settings -- sh -c 'echo new >a/twin'
        same kept "$(limen run --rw . --ro settings -- cat a/twin)"
        for mode in 300 600; do
            chmod $mode a/b
            fails "'$PWD/a/b' cannot be searched" limen run --rw . --hide .env -- true
        done"#,
    );
}

#[test]
fn a_write_to_a_granted_file_that_the_host_has_replaced_fails() {
    script(
        r#"echo old >log && mkfifo started replaced
        limen run --rw log -- sh -c 'echo; read -r _; cat log >&2; echo lost >>log' \
            >started <replaced 2>said &
        exec 3<started 4>replaced
        read -r _ <&3 && echo new >next && mv next log && echo >&4
        if wait $!; then false; fi
        same new "$(cat log)"
        grep -q '^old$' said && grep -q 'Stale file handle' said"#,
    );
}
