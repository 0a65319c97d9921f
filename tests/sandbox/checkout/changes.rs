//! `limen changes`.

use crate::script;

#[test]
fn list_and_diff_show_each_change_and_git_applies_the_patch() {
    script(
        r#"seq 20 | tee edited gone mode opened >'odd name' && cp -a . ../copy
        overlaid 'sed -i s/7/seven/ edited "odd name"; rm gone; chmod +x mode; : >>opened
            mkdir new; printf "a\r\nb" >new/file; ln -s /etc/passwd link'
        same "$(printf '%s\n' 'M edited' 'D gone' 'A link -> /etc/passwd' 'M mode' 'A new/' \
            'A new/file' 'M odd name')" "$(changes list)"
        same 'A new/file' "$(changes list new/file)"
        changes diff | git -C ../copy apply --whitespace=nowarn
        changes apply
        same "$(tree ../copy)" "$(tree .)""#,
    );
}

#[test]
fn some_paths_are_applied_and_others_discarded() {
    script(
        r#"mkdir old && echo old | tee a b old/c >old/d
        overlaid 'echo new | tee a >b; rm -r old; mkdir -p x/y; touch x/y/z x/other'
        changes apply a x/y/z
        changes discard b old/c
        same $'D old/d\nA x/other' "$(changes list)"
        same $'new\nold\nold' "$(overlaid 'cat a b old/*')"
        changes discard
        same '' "$(changes list)"
        same $'new\nold\nold\nold\nx/y/z' "$(cat a b old/*; find x -type f)""#,
    );
}

#[test]
fn what_the_host_has_changed_since_is_refused() {
    script(
        r#"mkdir folder && echo old | tee edited removed vanished folder/a >fine
        overlaid 'echo new | tee edited vanished added >fine; rm -r removed folder'
        echo own | tee edited removed added >folder/b && rm vanished
        same 5 "$(changes list | grep -c 'changed on the host')"
        fails "cannot apply '$PWD/edited': it has changed on the host" changes apply
        same $'own\nown\nown\nown\nnew' "$(cat edited removed added folder/b fine)"
        [ ! -e vanished ]
        same new "$(overlaid 'cat edited')""#,
    );
}

#[test]
fn nothing_is_written_through_a_link() {
    script(
        r#"mkdir a b ../outside && echo kept >../outside/file && ln ../outside/file twin
        before=$(tree ../outside)
        overlaid 'rmdir a; ln -s ../outside a; ln -s ../outside/file c; echo new | tee twin >b/file'
        rmdir b && ln -s ../outside b
        fails "cannot apply '$PWD/b'" changes apply
        fails '' overlaid 'echo new >a/file'
        changes discard b
        overlaid 'rm a c; mkdir a; echo new | tee a/file >c'
        changes apply a/file c
        same $'new\nnew' "$(cat a/file c)"
        same "$before" "$(tree ../outside)""#,
    );
}

/// Kills `apply` at every `stride`th system call that matches a pattern, and then repeats it.
fn crash_and_repeat(calls: &str, stride: u32) {
    let text = r#"mkdir -p gone/sub to-file && echo old | tee edited gone/sub/a to-file/a >to-folder
        work='echo new >edited; rm -r gone to-file to-folder; echo new >to-file
            mkdir -p to-folder/shut; echo new >to-folder/shut/a; chmod 500 to-folder/shut
            ln edited twin; echo new >unreadable; chmod 200 unreadable; ln -s edited link'
        cp -a . ../start && cp -a . ../native && (cd ../native && sh -ec "$work")
        crashes=0
        for call in $calls; do
            for step in $(seq 1 $stride 100); do
                cd $TOP && chmod -R u+rwX work && rm -rf work store && cp -a start work && cd work
                overlaid "$work"
                { strace -o /dev/null -e inject=/$call:signal=KILL:when=$step \
                    limen changes apply ../store; } 2>/dev/null && break
                crashes=$((crashes + 1))
                changes apply
                same "$(tree ../native)" "$(tree .)"
                same '' "$(changes list)"
            done
        done
        ((crashes > 0))"#;
    script(&format!("calls='{calls}' stride={stride}\n{text}"));
}

#[test]
fn applying_can_be_repeated_after_a_crash() {
    crash_and_repeat("unlink rename chmod", 7);
}

#[test]
#[ignore = "takes ten seconds"]
fn full_applying_can_be_repeated_after_a_crash_at_any_step() {
    for call in ["unlink", "rename", "mkdir", "^link", "chmod"] {
        crash_and_repeat(call, 1);
    }
}

#[test]
fn names_stay_text() {
    script(
        r#"overlaid 'touch "$(printf "a\033[2J\nA b\342\200\256")"'
        same 'A a\u{1b}[2J\nA b\u{202e}' "$(changes list)"
        same 0 "$({ changes list; changes diff; } | grep -c $'\033' || :)""#,
    );
}

#[test]
fn a_wrong_store_is_refused_with_the_reason() {
    script(
        r#"fails '--changes needs --overlay' limen run --changes ../store -- true
        fails 'No such file' changes list
        fails 'is not a store' limen run --overlay . --changes .. -- true
        fails "cannot overlay 'typo'" limen run --overlay typo --changes ../store -- true
        overlaid 'touch a'
        fails 'in use' flock ../store limen changes apply ../store
        fails 'is not in a folder' changes apply /etc
        echo 'limen changes 2' >../store/version
        fails 'needs a newer limen' changes apply
        fails 'needs a newer limen' overlaid true"#,
    );
}

#[test]
fn a_move_whose_target_is_refused_keeps_its_source() {
    script(
        r#"echo precious >a
        overlaid 'mv a b'
        echo own >b
        fails "cannot apply '$PWD/a'" changes apply
        same $'precious\nown' "$(cat a b)"
        rm b && changes apply
        same precious "$(cat -- *)""#,
    );
}

#[test]
fn no_set_id_file_gets_a_new_name() {
    script(
        r#"cp /bin/true s && chmod 4755 s
        overlaid 'touch s; ln s t'
        changes apply
        same 755 "$(stat -c %a t)""#,
    );
}

#[test]
fn a_path_that_is_too_long_holds_up_no_other() {
    script(
        r#"overlaid 'touch z; mkdir -p $(seq -f %0200g -s / 15); mv 0* a
            mkdir -p $(seq -f %0200g -s / 15); mv a $(seq -f %0200g -s / 15)'
        fails 'A z' changes list
        same 'A z' "$(changes list z)"
        fails 'its path is too long' changes apply
        [ -e z ]"#,
    );
}

#[test]
fn a_store_that_came_from_elsewhere_is_refused() {
    script(
        r#"overlaid 'touch a' && echo kept >../victim
        cp -a ../store planted
        fails 'was not made here' limen changes apply planted
        fails 'was not made here' limen run --overlay . --changes planted -- true
        stat -c '%i %W' planted >planted/identity
        same 'A a' "$(limen changes list planted)"
        ln -sf $TOP/victim planted/0/modes
        fails '' limen run --overlay . --changes planted -- true
        ln -sfn .. planted/0/root
        fails 'is damaged' limen changes apply planted
        same kept "$(cat ../victim)""#,
    );
}

#[test]
fn attributes_and_times_outlast_an_overlay() {
    const ATTRIBUTES: &str = r#"
import os, struct, sys
entries = [(1, 7, -1), (2, 6, 4711), (4, 4, -1), (16, 6, -1), (32, 0, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *it) for it in entries)
for path in sys.argv[2:]:
    if sys.argv[1] == "show":
        print(path, sorted((it, os.getxattr(path, it)) for it in os.listxattr(path)))
    elif sys.argv[1] == "drop":
        os.removexattr(path, "user.old")
    elif sys.argv[1].startswith("user."):
        os.setxattr(path, sys.argv[1], b"value")
    else:
        os.setxattr(path, "system.posix_acl_" + sys.argv[1], acl)
"#;
    crate::script_with(
        &[("attr", ATTRIBUTES)],
        r#"attr="python3 $TOP/attr" && mkdir folder && echo old | tee edited marked bare >touched
        $attr user.old edited bare folder && $attr access edited && $attr default folder
        cp -a . ../twin
        job="echo new | tee -a edited added >folder/inherits; mkdir made; touch -d @1000 touched
            $attr user.new added marked made folder; $attr drop bare"
        show="$attr show edited marked bare added made folder folder/inherits; stat -c %Y touched"
        expected=$(cd ../twin && sh -ec "$job; $show")
        same "$expected" "$(overlaid "$job; $show" --ro "$TOP/attr")"
        same $'M bare\nM edited\nM folder/\nM marked' "$(changes list | grep ^M)"
        changes apply
        same "$expected" "$(sh -ec "$show")"
        same '' "$(changes list)"

        overlaid "touch folder/more; $attr access bare" --ro "$TOP/attr"
        $attr drop folder && expected=$($attr show folder)
        same $'M bare\t(other ACL)' "$(changes list | grep ^M)"
        changes apply
        same "$expected" "$($attr show folder)""#,
    );
}

#[test]
fn a_store_does_not_mix_two_projects() {
    script(
        r#"mkdir ../other && touch notes && overlaid 'rm notes'
        cd ../other
        fails "has changes to '$TOP/work', which this run does not overlay" overlaid 'touch new'
        overlaid 'touch new' --overlay ../work
        changes apply ../work
        overlaid 'touch more'
        same $'A more\nA new' "$(changes list)""#,
    );
}
