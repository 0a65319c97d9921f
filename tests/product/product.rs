//! The product as a whole: the examples, `doctor`, `bench`, and the Linux source tree.

use std::fs;

use limen_test::shell::{bash, stdout};
use limen_test::{root, scratch};
use serde_json::Value;

const LIMEN: &str = env!("CARGO_BIN_EXE_limen");

/// Runs a script at the top of the checkout, with `$LIMEN` and a scratch folder `$OUT`.
fn sh(script: &str) -> String {
    let out = scratch();
    stdout(
        bash(root(), script)
            .env("LIMEN", LIMEN)
            .env("OUT", out.path()),
    )
}

#[test]
fn figure_1_adds_up_as_wc_does_on_both_engines() {
    let output = sh(r#"
        "$LIMEN" cc examples/total_size/total_size.c -o "$OUT/total_size.o" --verify never
        cc -Wall -Werror -Iinclude examples/total_size/main.c "$OUT/total_size.o" -o "$OUT/total_size"
        echo "$(cat Makefile Cargo.toml | wc -c) bytes"
        LIMEN_ENGINE=native "$OUT/total_size" Makefile Cargo.toml 2>&1 | sort
        "$LIMEN" vm --timeout 300 -- sh -c '"$0" load "$1" >/dev/null && "$1" Makefile Cargo.toml' \
            "$LIMEN" "$OUT/total_size" 2>&1 | sort
    "#);
    let lines: Vec<_> = output.lines().collect();
    assert_eq!([lines[1], lines[3]], [lines[0]; 2]);
    assert!(
        lines[2].starts_with("system calls: 2, crossings: 2 "),
        "{output}"
    );
    assert!(
        lines[4].starts_with("system calls: 2, crossings: 1 "),
        "{output}"
    );
}

fn check<'a>(doctor: &'a Value, name: &str) -> &'a Value {
    doctor["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["name"] == name)
        .unwrap()
}

#[test]
fn doctor_tells_what_is_there_and_how_to_get_the_rest() {
    let json = |script| serde_json::from_str::<Value>(&sh(script)).unwrap();
    let here = json(r#""$LIMEN" doctor --json"#);
    assert_eq!(check(&here, "qemu")["ok"], true);
    assert_eq!(check(&here, "qemu")["advice"], Value::Null);

    let bare = json(r#"PATH=/nowhere LIMEN_CLANG= "$LIMEN" doctor --json"#);
    assert_eq!(check(&bare, "compiler")["ok"], false);
    assert!(
        check(&bare, "compiler")["advice"]
            .as_str()
            .unwrap()
            .contains("apt install clang-19")
    );
    assert!(sh(r#"PATH=/nowhere "$LIMEN" doctor"#).contains("apt install qemu-system-x86"));

    let guest = json(
        r#"PATH=/usr/bin "$LIMEN" vm --timeout 300 -- env PATH=/nowhere "$LIMEN" doctor --json"#,
    );
    assert_eq!(check(&guest, "kernel-engine")["ok"], true);
}

#[test]
fn the_kernels_parts_can_be_switched_off() {
    let output = sh(r#"
        "$LIMEN" vm --timeout 300 -- sh -ec '
            for part in bpf_anycall sbpf; do echo 1 >/proc/sys/kernel/${part}_disabled; done
            "$0" doctor | tr -s " "
            "$0" find --magic "//! " crates/cli/src
        ' "$LIMEN"
    "#);
    for line in [
        "anycall switched-on no kernel.bpf_anycall_disabled is 1",
        "anycall kernel-engine no AnyCall is switched off by the sysctl",
        "sbpf switched-on no kernel.sbpf_disabled is 1",
        "sbpf region yes",
        "sbpf blessing no blessing and slots are switched off by the sysctl",
        "crates/cli/src/doctor.rs",
    ] {
        assert!(output.contains(line), "{line}\n{output}");
    }
}

/// The benchmark checks that its variants agree. This checks that all of them ran.
#[test]
fn bench_has_every_experiment_and_says_what_each_figure_is() {
    let report = sh(r#"
        mkdir -p "$OUT/tree/sub"
        for i in $(seq 40); do echo '#!/bin/sh' >"$OUT/tree/sub/$i.sh"; echo text >"$OUT/tree/$i"; done
        "$LIMEN" bench anycall --json --tree "$OUT/tree"
    "#);
    let report: Value = serde_json::from_str(&report).unwrap();
    let results = report["results"].as_array().unwrap();
    for (name, variants, unit) in [
        (
            "getpid-300",
            &["plain", "anycall"][..],
            "guest instructions a call",
        ),
        ("getpid-load", &["anycall"], "guest instructions"),
        (
            "open-close-300",
            &["plain", "anycall", "io_uring"],
            "guest instructions a file",
        ),
        (
            "search",
            &["libc", "sys", "sys-burst", "anycall", "io_uring"],
            "guest instructions a file",
        ),
        (
            "search-chunk-4096",
            &["sys-burst", "anycall"],
            "guest instructions a file",
        ),
        ("auto-find-10", &["twin"], "guest instructions"),
        ("preloaded-first-call", &["extra"], "guest instructions"),
        ("preload-limen_transfer", &["anycall"], "guest instructions"),
        ("seccomp-getpid", &["anycall"], "guest instructions a call"),
        ("audit-search", &["anycall"], "guest instructions a file"),
        (
            "native-search",
            &["twin", "io_uring", "ripgrep", "find-xargs"],
            "ms",
        ),
    ] {
        for variant in variants {
            let result = results
                .iter()
                .find(|result| result["name"] == name && result["variant"] == *variant);
            let result = result.unwrap_or_else(|| panic!("no {name} {variant}"));
            let figures = ["min", "median", "max"].map(|key| result[key].as_f64().unwrap());
            assert!(result["unit"] == unit && figures.is_sorted(), "{result}");
        }
    }
    assert_eq!(report["machine"]["guest"]["files"], 80);
}

#[test]
fn bench_refuses_emulated_time() {
    let output = sh(r#"! LIMEN_VM=tcg "$LIMEN" bench anycall --tree docs 2>&1"#);
    assert!(output.contains("emulated time says nothing"), "{output}");
}

#[test]
fn the_manual_lists_every_libc_like_call() {
    let manual = fs::read_to_string(root().join("docs/manual/routines.md")).unwrap();
    let header = fs::read_to_string(root().join("include/limen/routine/calls.h")).unwrap();
    let names = header
        .lines()
        .filter_map(|line| line.strip_prefix("#define ")?.split_once('('));
    let calls: Vec<_> = names
        .map(|(name, _)| name)
        .filter(|name| !name.starts_with('_'))
        .collect();
    let missing: Vec<_> = calls
        .iter()
        .filter(|name| !manual.contains(&format!("`{name}`")))
        .collect();
    assert!(
        calls.contains(&"getdents64") && missing.is_empty(),
        "{missing:?}"
    );
}

#[test]
#[ignore = "long"]
fn full_every_engine_agrees_with_gnu_on_the_linux_source() {
    let output = sh(r#"
        compare=$PWD/tests/product/linux_tree.sh
        "$compare" "$LIMEN" "$LIMEN_LINUX_TREE" native uring auto
        tar -C "$LIMEN_LINUX_TREE" -c . | "$LIMEN" vm --memory 3G --timeout 3000 -- \
            sh -c 'mkdir /tmp/linux && tar -C /tmp/linux -x && "$0" "$LIMEN" /tmp/linux kernel' "$compare"
    "#);
    println!("{output}");
    assert_eq!(output.matches("agrees with GNU").count(), 4);
}

/// The fork matters: each process gets a new delegate, which must keep the routine.
#[test]
fn the_anycall_delegate_makes_its_batches_in_the_kernel_or_falls_back() {
    let output = sh(r#"
        cc -O2 -Wall -Werror tests/product/connections.c -o "$OUT/connections"
        "$LIMEN" vm --cpus 1 --append clearcpuid=smap --timeout 300 -- sh -ec '
            cd /sys/kernel/tracing
            event=events/syscalls/sys_enter_bpf
            echo "cmd == 10" >$event/filter
            echo 1 >$event/enable
            "$LIMEN" run --net --io anycall --stats -- "$0" 2>&1
            echo "delegates that ran it: $(sed -n "s/.*-\([0-9]*\) .*sys_bpf.*/\1/p" trace | sort -u | wc -l)"
            switch=/proc/sys/kernel/bpf_anycall_disabled
            mkfifo /tmp/in /tmp/out
            "$LIMEN" run --net --ro "$0" --io anycall -- sh -c "echo; read go; $0" </tmp/in >/tmp/out &
            exec 3>/tmp/in 4</tmp/out
            read started <&4
            echo 1 >$switch
            echo >&3
            cat <&4
            wait $!
            "$LIMEN" run --io anycall -- true 2>&1 || echo "status $?"
        ' "$OUT/connections"
    "#);
    assert_eq!(output.matches("all bytes came back").count(), 4, "{output}");
    for part in [
        r#""delegate":"anycall""#,
        "delegates that ran it: 2\n",
        "cannot use --io anycall: AnyCall is switched off",
        "status 125",
    ] {
        assert!(output.contains(part), "{part}\n{output}");
    }
}

#[test]
fn the_picture_has_a_bar_as_long_as_the_logarithm_of_each_ratio() {
    let output = sh(r#"
        cd "$OUT"
        echo '{"machine": {}, "results": []}' >libos.json
        "$LIMEN" bench report . --picture 2>&1 && exit 1
        ratio() { printf '{"name": "%s", "variant": "%s/native", "median": %s}' "$@"; }
        cat >libos.json <<END
        {"machine": {"cpu": "<&>"}, "results": [$(ratio git limen 2), $(ratio git-cpu gvisor 8),
            $(ratio git bubblewrap 0.5)]}
END
        "$LIMEN" bench report . --picture | tee picture.svg
        python3 -c 'import xml.dom.minidom as xml; xml.parse("picture.svg")'
    "#);
    assert!(output.contains("has no everyday job"), "{output}");
    assert_eq!(output.matches("not measured").count(), 9 * 4 * 2 - 3);
    // The axis goes from 0.5 to 8, so a doubling is a quarter of its 260 points.
    for (ratio, left, width) in [("0.50", 190, 65), ("2.00", 255, 65), ("8.00", 585, 195)] {
        let bar = output.lines().find(|it| it.contains(ratio)).unwrap();
        let is_right = bar.starts_with(&format!(r#"<rect x="{left}.0""#))
            && bar.contains(&format!(r#"width="{width}.0""#));
        assert!(is_right, "{bar}");
    }
}

#[test]
fn settings_that_stop_the_sandbox_are_named() {
    let output = sh(r#"
        "$LIMEN" doctor | grep -E ' (memory-files|low-memory) '
        "$LIMEN" vm --timeout 300 --append 'sysctl.vm.memfd_noexec=2 sysctl.vm.mmap_min_addr=131072' -- \
            sh -c '"$LIMEN" doctor; "$LIMEN" run -- true; echo "status $?"' 2>&1
    "#);
    for part in [
        "memory-files   yes",
        "low-memory     yes",
        "memory-files   no   the library OS runs from a memory file",
        "low-memory     no   vm.mmap_min_addr is 131072",
        "limen run: cannot make the sandbox's memory files: the library OS runs from a memory \
         file, which the sysctl vm.memfd_noexec=2 forbids",
        "status 125",
    ] {
        assert!(output.contains(part), "{part}\n{output}");
    }
}

#[test]
fn a_full_stderr_changes_no_status() {
    sh(r#"
        cd "$OUT"
        echo 'long broken(void) {' >broken.c
        while read -r status arguments; do
            "$LIMEN" $arguments </dev/null 2>/dev/full >/dev/null && got=0 || got=$?
            [ $got = $status ] || { echo "limen $arguments: status $got" && exit 1; }
        done <<END
        1 cc broken.c -o broken.o
        1 cc missing.c -o missing.o
        1 man /dev/null/pages
        1 sbpf sign missing.so --key missing.pem
        1 sign --manifest missing.toml --key missing.pem
        1 changes list missing
        1 decrypt --key missing.key from to
        2 audit missing.o --compare missing.json
        1 find missing --magic x
        0 du -s -d0
        127 run -- missing
        2 unknown
END"#);
}

#[test]
fn the_report_plots_what_was_measured_and_says_what_was_not() {
    let output = sh(r#"
        cd "$OUT"
        "$LIMEN" bench report . 2>&1 && exit 1
        echo '{}' >anycall.json
        "$LIMEN" bench report . 2>&1 && exit 1
        figure() { printf '{"name": "search", "variant": "%s", "unit": "%s", "median": %s}' "$@"; }
        cat >anycall.json <<END
        {"machine": {"cpu": "<script>"}, "results": [$(figure anycall/sys-burst 'ratio of ns' 0.5),
            $(figure io_uring 'ns a file' 30), $(figure sys-burst 'ns a file' 20)]}
END
        "$LIMEN" bench report .
    "#);
    for part in [
        "has no results",
        "anycall.json\": no results",
        "&lt;script&gt;",
        "<td>Not measured",
    ] {
        assert!(output.contains(part), "{part}\n{output}");
    }
    let anycall = output.split("<h2>").nth(1).unwrap();
    for part in [
        ">0.76<",
        ">0.50<",
        ">1.50<",
        r#"width="440.0""#,
        "Time on hardware",
    ] {
        assert!(anycall.contains(part), "{part}\n{anycall}");
    }
    assert_eq!(anycall.matches("not measured").count(), 3);
}
