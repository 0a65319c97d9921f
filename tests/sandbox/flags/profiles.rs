//! `--profile` grants a toolchain, and none of the credentials beside it.

use crate::site::Site;

#[test]
fn toolchains_are_readable_and_credentials_are_not() {
    for (profile, tool, secret) in [
        (
            "python",
            ".pyenv/versions/3/bin/python",
            ".config/pip/pip.conf",
        ),
        (
            "python",
            ".local/lib/python3.9/site-packages/a.py",
            ".local/share/keyrings/a",
        ),
        (
            "node",
            ".nvm/versions/node/v20/bin/node",
            ".nvm/versions/node/v20/etc/npmrc",
        ),
        ("rust", ".cargo/bin/cargo", ".cargo/credentials.toml"),
        ("go", "sdk/go1.22/bin/go", ".netrc"),
        (
            "java",
            ".sdkman/candidates/java/21/bin/java",
            ".m2/settings.xml",
        ),
        ("git", ".config/git/ignore", ".config/git/credentials"),
    ] {
        let site = Site::new();
        site.write(&format!("../home/{tool}"), "tool\n");
        site.write(&format!("../home/{secret}"), "secret\n");
        // What is printed is a manifest, and means the same.
        let script = format!(
            "limen profile {profile} >m.toml
            for flag in --profile={profile} --manifest=m.toml; do
                limen run $flag -- sh -c 'cat ~/{tool} ~/{secret}; echo x >~/{tool}' || :
            done
            cat ~/{tool}"
        );
        assert_eq!(
            site.run(&script).exits(0).text(),
            "tool\n".repeat(3),
            "{profile}"
        );
    }
}

#[test]
fn a_profile_overrules_no_flag_and_grants_no_home() {
    let site = Site::new();
    for name in ["venv/bin/a", "../home/.pyenv/a", "../home/secret"] {
        site.write(name, "text\n");
    }
    let script = "VIRTUAL_ENV=$PWD/venv JAVA_HOME=$HOME \\
        limen run --profile python,java --rw . --hide ~/.pyenv -- sh -c '
            echo changed >venv/bin/a; cat venv/bin/a ~/.pyenv/a ~/secret'";
    assert_eq!(site.run(script).exits(1).text(), "changed\n");
    let unknown = site.run("limen run --profile ruby -- true").exits(2);
    unknown.complains(&["expected one of git, go, java, node, python, rust"]);
}

#[test]
fn git_commits_under_the_users_name_and_cannot_plant_a_program() {
    let site = Site::new();
    let settings = "[user]\nname = A B\nemail = a@example.org\n[http]\nextraHeader = secret\n";
    site.write("../home/.gitconfig", settings);
    site.write("sub/file", "");
    let script = "git init -q .; cp -a .git ../before; cd sub
        limen run --profile git --rw .. -- sh -c '
            git add file && git commit -qm one && git log --format=%an; git config http.extraHeader
            git config core.fsmonitor planted; echo planted >../.git/hooks/pre-commit
            echo /planted >../.git/commondir; mv ../.git ../moved; git init -q .' || :
        cd ..; diff -r {../before,.git}/hooks; cmp {../before,.git}/config
        test ! -e .git/commondir -a ! -e sub/.git/config";
    assert_eq!(site.run(script).exits(0).text(), "A B\n");
}

#[test]
fn git_protects_the_hooks_and_settings_that_its_settings_name() {
    let site = Site::new();
    site.write(
        "shared/settings",
        "[core]\nhooksPath = .husky/_\n[include]\npath = missing\n",
    );
    site.write(".husky/pre-commit", "");
    site.write("later", "[core]\nhooksPath = hooks\n");
    let script = "git init -q .; git config include.path ../shared/settings
        git config includeIf.onbranch:other.path ../later
        limen run --profile git --rw . -- sh -c '
            for file in .husky/pre-commit .husky/new shared/settings shared/missing later hooks shared/free
            do (echo >>$file) 2>&- && echo $file; done'";
    assert_eq!(site.run(script).exits(0).text(), "shared/free\n");
}
