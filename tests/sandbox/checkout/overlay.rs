//! What a program sees in an overlay, with Linux itself as the oracle.

use crate::{script, script_with};

/// For each seed: three runs from one store, of which the even seeds apply a part after each.
/// The odd ones make hard links instead, which an overlay parts once they are the real folder's.
fn compare_with_linux(seeds: &str) {
    let text = r#"operate() { "${@:3}" python3 -IS ../operations.py $seed.$1 $2 $links; }
        for seed in $(seq SEEDS); do
            cd $TOP && rm -rf native work store && mkdir native && cd native
            links= && operate start 300 >/dev/null && cp -a . ../work
            before=$(tree .)
            ((seed % 2 == 0)) || links=links
            for turn in a b c; do
                expected=$(cd ../native && operate $turn 150)
                cd ../work
                same "$expected" "$(operate $turn 150 limen run --overlay . --changes ../store \
                    --ro ../operations.py --)"
                same "$before" "$(tree .)"
                [ "$links" ] || { changes apply $turn 2>/dev/null && before=$(tree .); }
            done
            changes apply
            same "$(tree ../native)" "$(tree .)"
            same '' "$(changes list)"
        done"#;
    let program = ("operations.py", include_str!("operations.py"));
    script_with(&[program], &text.replace("SEEDS", seeds));
}

#[test]
fn random_operations_give_the_same_results_and_the_same_tree() {
    compare_with_linux("1 4");
}

#[test]
#[ignore = "takes a minute"]
fn full_random_operations_give_the_same_results_and_the_same_tree() {
    (1..10).for_each(|tens| compare_with_linux(&format!("{tens}0 {tens}9")));
}

#[test]
fn starting_and_reading_put_nothing_in_the_store() {
    script(
        r#"overlaid true && empty=$(tree ../store)
        mkdir -p a/b && touch $(seq -f a/b/%g 200)
        same 200 "$(overlaid 'cat a/b/*; find . -type f | wc -l')"
        same "$empty" "$(tree ../store)""#,
    );
}

#[test]
fn a_later_run_goes_on_and_can_start_a_program_of_the_store() {
    script(
        r#"echo old >gone
        overlaid 'rm gone; mkdir bin; cp /bin/ls bin/list'
        same bin "$(limen run --overlay . --changes ../store -- bin/list)"
        same gone "$(ls)""#,
    );
}

#[test]
fn processes_that_copy_up_at_once_lose_nothing() {
    script(
        r#"mkdir -p a/b && touch $(seq -f a/b/%g 20)
        overlaid 'for n in 1 2 3 4; do (for file in a/b/*; do echo $n >>$file; done) & done; wait'
        changes apply
        same 80 "$(cat a/b/* | wc -l)""#,
    );
}

#[test]
fn a_real_folder_moves_with_all_that_is_in_it() {
    script(
        r#"mkdir -p a/b/empty && seq 100 | split -l 2 - a/b/ && ln -s b a/link && chmod 555 a/b
        cp -a . ../native && work='echo >>a/b/aa; rm a/link; mv a c'
        (cd ../native && sh -ec "$work") && overlaid "$work"
        changes apply
        same "$(tree ../native)" "$(tree .)""#,
    );
}

#[test]
fn a_working_directory_sees_both_layers_and_follows_a_rename() {
    script(
        r#"mkdir -p a/b && echo real | tee a/b/kept a/b/gone >a/edited && mkfifo a/fifo
        work='top=$PWD; cd a; rm b/gone; echo new | tee b/new >>edited; cat edited b/* ../a/b/kept
            echo piped >fifo & cat fifo; mv "$top/a" "$top/c"; mkdir "$top/a"; touch here
            cat b/kept; ls . b ../a; find .. -name here; rm -r "$top/c"; touch late 2>&1 || :'
        cp -a . ../native
        for way in --delegate-all --stats; do
            same "$(cd ../native && cp -a . ../copy && cd ../copy && sh -ec "$work")" \
                "$(overlaid "$work" $way)"
            rm -r ../copy ../store
        done"#,
    );
}

#[test]
fn the_real_modes_hold() {
    script(
        r#"mkdir shut && touch shut/a file && chmod 555 shut && chmod 444 file
        for attempt in 'echo >file' 'touch shut/b' 'rm -f shut/a' 'mv shut/a b'; do
            fails 'Permission denied' overlaid "$attempt"
        done
        same '' "$(changes list)""#,
    );
}

#[test]
fn the_store_is_out_of_reach_even_inside_a_grant() {
    script(
        r#"same a "$(limen run --overlay . --changes store -- sh -c 'touch a; ls -A')"
        fails 'No such file' overlaid 'ls ../store' --rw ..
        fails 'busy' limen run --overlay . --changes ../home/store --rw .. -- mv ../home ../moved"#,
    );
}

#[test]
fn a_writable_folder_inside_is_the_real_one() {
    script(
        r#"mkdir cache
        overlaid 'echo a >a; cp a b; mv b cache' --rw cache
        same $'./cache\n./cache/b' "$(find . -mindepth 1)"
        same 'A a' "$(changes list)""#,
    );
}

#[test]
fn a_run_that_names_no_store_says_where_its_own_is() {
    script(
        r#"same '' "$(limen run --overlay . -- true 2>&1; ls ~/.local/state/limen)"
        said=$(limen run --overlay . -- touch a 2>&1)
        same 'A a' "$(${said##*run: })""#,
    );
}
