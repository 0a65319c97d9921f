//! Which routines load, and what their authors are told when they do not.
//!
//! `accepted.c` and `refused.c` have a section `#ifdef CASE_name` for each routine, and in
//! it a comment that says what to expect.

use std::fs;

use super::{Workshop, fixture};
use crate::command::{LIMEN, Run, text};

struct Case {
    name: String,
    /// The comment: its line, the word before its colon, and the rest.
    line: usize,
    kind: String,
    words: String,
}

impl Case {
    fn all_in(source: &str) -> Vec<Self> {
        let (mut cases, mut name) = (Vec::new(), None);
        let source = fs::read_to_string(source).unwrap();
        for (line, text) in (1..).zip(source.lines()) {
            if let Some(next) = text.strip_prefix("#ifdef CASE_") {
                assert_eq!(name.replace(next), None, "a case expects nothing");
            } else if let Some((_, comment)) = text.split_once("// => ") {
                let (kind, words) = comment.split_once(": ").unwrap();
                let (name, kind, words) = (name.take().unwrap().into(), kind.into(), words.into());
                cases.push(Self {
                    name,
                    line,
                    kind,
                    words,
                });
            }
        }
        assert!(name.is_none() && !cases.is_empty());
        cases
    }

    fn cc(&self, shop: &Workshop, source: &str) -> std::process::Command {
        let name = &self.name;
        let (section, function) = (format!("-DCASE_{name}"), format!("-DROUTINE=case_{name}"));
        shop.cc(&[source, &section, &function, "-o", &format!("{name}.o")])
    }
}

/// Links `./cases`, which prints a line about each.
fn link(shop: &Workshop, cases: &[Case]) {
    let mut args = vec![
        "-DCASES=".to_owned(),
        fixture("cases_main.c"),
        "-ocases".into(),
    ];
    for case in cases {
        args[0] += &format!("CASE({})", case.name);
        args.push(format!("{}.o", case.name));
    }
    shop.gcc(&args.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
fn ordinary_c_is_accepted() {
    let (shop, source) = (Workshop::new(), fixture("accepted.c"));
    let cases = Case::all_in(&source);
    let mut expected = String::new();
    for case in &cases {
        assert_eq!(text(&case.cc(&shop, &source).exits(0).stderr), "");
        expected += &format!("case_{}: {}\n", case.name, case.words);
    }
    link(&shop, &cases);
    assert_eq!(
        text(&shop.command("./cases", &["native"]).exits(0).stdout),
        expected
    );
    let got = shop.in_guest("./cases kernel");
    assert!(got == expected, "{got}");
}

#[test]
fn a_refusal_names_the_line_and_the_cure() {
    let (shop, source) = (Workshop::new(), fixture("refused.c"));
    let (late, early): (Vec<_>, _) = Case::all_in(&source)
        .into_iter()
        .partition(|case| case.kind == "verifier");
    let mut wrong = Vec::new();
    let mut check = |case: &Case, message: &str| {
        let place = match &*case.kind {
            "file" => source.clone(),
            _ => format!("{source}:{}:", case.line),
        };
        // clang quotes the line, and with it the comment.
        let has_words = |line: &str| line.contains(&case.words) && !line.contains("// =>");
        if !message.contains(&place) || !message.lines().any(has_words) {
            wrong.push(format!(
                "{} wants line {}, {:?}: {message}",
                case.name, case.line, case.words
            ));
        }
    };

    for case in &early {
        check(case, &text(&case.cc(&shop, &source).exits(1).stderr));
        assert!(!shop.path().join(format!("{}.o", case.name)).exists());
    }
    for case in &late {
        case.cc(&shop, &source).exits(0);
    }
    link(&shop, &late);
    let messages = shop.in_guest("./cases kernel");
    assert_eq!(messages.lines().count(), late.len(), "{messages}");
    for (case, message) in late.iter().zip(messages.lines()) {
        check(case, message);
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn limen_cc_verifies_before_it_writes() {
    let shop = Workshop::new();
    let cc = |source, case| {
        shop.command(
            LIMEN,
            &["cc", &fixture(source), case, "-DROUTINE=f", "-o", "f.o"],
        )
    };
    cc("refused.c", "-DCASE_unchecked").complains(1, &["refused.c:", "refuses f()", "for NULL"]);
    assert!(!shop.path().join("f.o").exists());
    assert_eq!(
        text(&cc("accepted.c", "-DCASE_no_calls").exits(0).stderr),
        ""
    );
    assert!(shop.path().join("f.o").exists());
}
