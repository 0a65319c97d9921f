//! The private folders swallow no data, and give tools a home.

use crate::script;

#[test]
fn a_database_in_tmp_keeps_its_rows_or_takes_none() {
    script(
        r#"db=$(mktemp /tmp/limen-test-XXXXXX.db) && trap 'rm -f $db $db-*' EXIT
        for mode in wal delete; do
            sqlite3 $db "pragma journal_mode = $mode; create table $mode$mode(a)" >/dev/null
            fails '' limen run --rw $db -- sqlite3 $db "insert into $mode$mode values (1)"
            same ok "$(sqlite3 $db 'pragma integrity_check')"
        done
        fails busy limen run --rw $db -- sh -c "echo new >/tmp/new && mv /tmp/new $db"
        limen run --rw $db -- cp /etc/passwd $db && cmp /etc/passwd $db"#,
    );
}

#[test]
fn what_is_moved_into_a_private_folder_is_kept() {
    script(
        r#"for TMPDIR in $TMPDIR /dev/shm; do
            for move in 'mv a /tmp/x' 'mv a /var/tmp; cd /var/tmp; mkdir b; mv a b/c' \
                'mv folder /dev/shm' 'mkdir ~/.trash; mv a ~/.trash'; do
                mkdir -p folder && echo precious | tee a >folder/a
                said=$(limen run --rw . -- sh -ec "$move" 2>&1)
                kept=${said##*it is now \'} && kept=${kept%\'}
                grep -rq precious "$kept"
                rm -r "$(grep -o '^.*/limen-kept-[^/]*' <<<"$kept")"
            done
        done"#,
    );
}

#[test]
fn a_link_that_became_the_last_name_is_kept() {
    script(
        r#"echo precious >a
        same '' "$(limen run --rw . -- ln a /tmp/x 2>&1)"
        limen run --rw . -- sh -c 'ln a /tmp/x && rm a'
        same precious "$(cat $TMPDIR/limen-kept-*/tmp/x)""#,
    );
}

#[test]
fn output_to_a_working_directory_of_tmp_is_kept() {
    script(
        r#"cd /tmp
        said=$(limen run -- sh -c 'echo result >out' 2>&1)
        kept=$(echo $TMPDIR/limen-kept-*/tmp/out)
        same result "$(cat $kept)"
        [[ $said == *"'/tmp/out'"*"'$kept'" ]]"#,
    );
}

#[test]
fn temporary_files_go_without_a_word() {
    script(
        r#"touch a
        same '' "$(limen run --rw . -- sh -c 'echo >/tmp/b; mv a /tmp; mv /tmp/a .' 2>&1)"
        same '' "$(ls -A $TMPDIR)""#,
    );
}

#[test]
fn dot_folders_of_the_home_are_private_and_other_names_are_denied() {
    script(
        r#"mkdir ~/.ssh ~/notes && echo key | tee ~/.ssh/id ~/.netrc >~/notes/a
        before=$(tree ~)
        fails 'No such file' limen run -- cat ~/.ssh/id
        fails 'No such file' limen run -- cat ~/.netrc
        same mine "$(limen run -- sh -ec 'mkdir -p ~/.ssh ~/.cache/a; cd ~/.cache/a
            echo mine >../../.ssh/id; [ "$(pwd -P)" = ~/.cache/a ]; cat ~/.ssh/id')"
        for attempt in 'cat ~/notes/a' 'ls ~' 'mkdir ~/go' 'echo >>~/.netrc' 'echo >~/.new' \
            'touch /tmp/a; mv /tmp/a ~/.new' 'mkdir ~/.a; cat ~/.a/../notes/a' \
            'mkdir ~/.a; cd ~/.a; echo >../notes.txt'; do
            fails 'Permission denied' limen run -- sh -c "$attempt"
        done
        same "$before" "$(tree ~)""#,
    );
}

#[test]
fn a_grant_in_a_dot_folder_shows_through() {
    script(
        r#"mkdir -p ~/.tool/bin && echo code >~/.tool/bin/a && echo key >~/.tool/credentials
        same code "$(limen run --ro ~/.tool/bin -- sh -ec '
            echo >~/.tool/lock; [ ! -e ~/.tool/credentials ]; cat ~/.tool/bin/a')"
        [ ! -e ~/.tool/lock ]
        limen run --rw ~ -- mkdir ~/.real && [ -d ~/.real ]"#,
    );
}

#[test]
fn the_limit_on_disk_ends_the_run_and_says_so() {
    script(
        r#"ends() {
            local status=0 said
            said=$("$@" 2>&1) || status=$?
            same 153 $status && [[ $said == *'more than 4M'*--max-disk* ]]
        }
        fill='head -c 3M /dev/zero'
        limen run --max-disk 4M --rw . -- sh -c "$fill >/tmp/a; ln /tmp/a /tmp/b; $fill | tee a >b"
        for work in "mkdir ~/.a; $fill | tee /dev/shm/a >~/.a/b" 'cd /tmp; seq 1500 | xargs touch' \
            "exec >/tmp/a; rm /tmp/a; $fill; $fill"; do
            ends limen run --max-disk 4M -- sh -c "$work; sleep 50"
        done
        same '' "$(ls -A $TMPDIR)"
        overlaid "$fill >c" --max-disk 4M
        printf 'version = 1\nlimits.disk = "4M"' >../m.toml
        ends overlaid "$fill >d" --manifest ../m.toml"#,
    );
}

/// `start SCRIPT` starts a run and waits for its word. `kill_all` leaves nobody to clean up after it.
const KILLING: &str = r#"
    family() { echo $1; for child in $(pgrep -P $1); do family $child; done; }
    start() {
        exec {word}< <(exec limen run --rw $TOP/work -- sh -c "$1; echo ready; exec sleep 600")
        run=$!
        read -r -u $word
    }
    kill_all() {
        local all=$(family $run)
        kill -STOP $all && kill -KILL $all || true
        flock $TMPDIR/limen-run-* true
    }
"#;

#[test]
fn the_next_run_clears_away_a_killed_runs_folders_and_no_others() {
    script(&format!(
        r#"{KILLING}
        start 'mkdir /tmp/junk; echo >/tmp/junk/file; chmod 0 /tmp/junk'
        limen run -- true
        test -d $TMPDIR/limen-run-*/tmp/junk
        kill_all
        cp -a $TMPDIR/limen-run-* $TMPDIR/limen-run-copy.lock 2>/dev/null || true
        mkdir $TMPDIR/limen-run-unlocked $TMPDIR/limen-run-mutex.lock
        ln -s $TOP/work $TMPDIR/limen-run-link.lock && touch file
        same '' "$(limen run -- true 2>&1)"
        chmod -R u+rwx $TMPDIR/limen-run-copy.lock
        same 'limen-run-copy.lock limen-run-link.lock limen-run-mutex.lock limen-run-unlocked file' \
            "$(echo $(ls $TMPDIR; ls))""#
    ));
}

#[test]
fn the_users_files_outlast_a_killed_run() {
    script(&format!(
        r#"{KILLING}
        echo precious >a
        for work in 'mv a /tmp' 'echo precious >result'; do
            start "$work"
            kill_all
            said=$(limen run -- true 2>&1)
            kept=$(echo $TMPDIR/limen-kept-*)
            [[ $said == *"may hold your files"*"'$kept'" ]]
            grep -rq precious $kept
            rm -r $kept
            same '' "$(ls $TMPDIR)"
            cd /tmp
        done"#
    ));
}
