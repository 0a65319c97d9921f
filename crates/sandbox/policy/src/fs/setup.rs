//! From a run's grants to its [`Tree`].

use std::io::{self, ErrorKind, IsTerminal};
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::tcgetsid;

use super::file::{Access, proc_fd_path};
use super::links;
use super::rules::Rule;
use super::tmp::PrivateTmp;
use super::tree::Tree;
use super::unix::UnixSockets;
use crate::overlay::{Overlay, Store};
use crate::say::{cause, quoted, say};
use crate::{Grants, defaults};

/// The file side of a policy.
pub struct Setup {
    pub tree: Tree,
    pub unix: UnixSockets,
    pub terminals: [Option<usize>; 2],
    /// The node of the caller's working directory.
    pub cwd: Option<usize>,
    pub tmp: Option<PrivateTmp>,
    pub store: Option<Store>,
}

fn refusal(verb: &str, path: &Path, error: io::Error) -> anyhow::Error {
    anyhow!("cannot {verb} {}: {}", quoted(path), cause(error))
}

impl Setup {
    pub fn new(grants: &Grants, program: &Path) -> Result<Self> {
        let mut tree = Tree::new().context("cannot open / and /proc")?;
        let shared = tree.insert_shared();
        let terminals = grant_defaults(&mut tree);
        let store = add_overlays(&mut tree, grants)?;
        let mut given = Vec::new();
        for (paths, rule, verb) in [
            (&grants.write, Rule::Write, "grant"),
            (&grants.read, Rule::Read, "grant"),
            (&grants.hide, Rule::Hide, "hide"),
        ] {
            for path in paths {
                let node = path::absolute(path).and_then(|path| Ok(tree.add_rule(&path, rule)?));
                given.push((
                    path,
                    rule,
                    node.map_err(|error| match error.kind() {
                        ErrorKind::NotFound if rule == Rule::Write => {
                            anyhow!(
                                "{}; to let the program create it, grant its folder",
                                refusal(verb, path, error)
                            )
                        }
                        _ => refusal(verb, path, error),
                    })?,
                ));
            }
        }
        match path::absolute(program).and_then(|path| Ok(tree.grant_program(&path)?)) {
            // Then an earlier run has left it in an overlay.
            Err(error) if error.kind() == ErrorKind::NotFound && store.is_some() => {}
            result => result.map_err(|error| refusal("grant", program, error))?,
        }
        for path in &grants.examine {
            path::absolute(path)
                .and_then(|path| Ok(tree.insert(&path)?))
                .map_err(|error| refusal("grant", path, error))?;
        }
        let unix = UnixSockets::new(&grants.unix, &mut tree)?;
        let cwd = env::current_dir()
            .ok()
            .and_then(|cwd| tree.insert(&cwd).ok());
        let home = grants
            .home
            .as_deref()
            .filter(|home| home.is_absolute() && home.is_dir());
        let home = home.and_then(|home| tree.insert(home).ok());
        for &(path, rule, node) in &given {
            // Where the program could not make it, a missing path is a mistake.
            let mut above = std::iter::successors(Some(node), |&it| {
                Some(tree.node(it).parent).filter(|&up| up != it)
            });
            if rule == Rule::Read
                && !tree.existed(node)
                && !above.any(|it| tree.access(it) == Access::Write)
            {
                return Err(refusal("grant", path, rustix::io::Errno::NOENT.into()));
            }
        }
        let [read_only, hidden] = hard_links(&tree, grants, &given)?;
        let protected = grants.protect.iter().chain(&read_only);
        let hidden = hidden.iter().chain(store.iter().map(|store| &store.path));
        for (path, hides) in (protected.map(|it| (it, false))).chain(hidden.map(|it| (it, true))) {
            path::absolute(path)
                .and_then(|path| Ok(tree.protect(&path, hides)?))
                .map_err(|error| refusal("protect", path, error))?;
        }

        let mut tmp = None;
        tree.finish(shared, home, cwd, &mut tmp)?;
        for (path, rule, node) in given {
            if tree.is_proc(node) {
                let effect = if rule == Rule::Hide {
                    "hides in part"
                } else {
                    "opens further"
                };
                say(format_args!(
                    "{} is in /proc, which no flag {effect}",
                    quoted(path)
                ));
            }
        }
        Ok(Self {
            tree,
            unix,
            terminals,
            cwd,
            tmp,
            store,
        })
    }
}

/// The names that a wider grant has for the files that are to be read-only, and to be hidden.
fn hard_links(
    tree: &Tree,
    grants: &Grants,
    given: &[(&PathBuf, Rule, usize)],
) -> Result<[Vec<PathBuf>; 2]> {
    let nested = given.iter().filter(|&&(_, rule, node)| {
        rule == Rule::Read && tree.access(tree.node(node).parent) == Access::Write
    });
    // A change in an overlay goes to a copy, which the other names do not share.
    let read_only = nested.map(|it| it.0).chain(&grants.protect);
    let visible = grants.write.iter().chain(&grants.overlay);
    Ok([
        links::names_of(read_only, grants.write.iter())?,
        links::names_of(grants.hide.iter(), visible.chain(&grants.read))?,
    ])
}

/// Gives the nodes of /dev/tty and /dev/pts.
fn grant_defaults(tree: &mut Tree) -> [Option<usize>; 2] {
    // No system has them all.
    for (paths, access) in [
        (defaults::READ, Access::Read),
        (defaults::DEVICES, Access::Device),
        (defaults::TRAVERSABLE, Access::None),
    ] {
        paths
            .iter()
            .for_each(|path| _ = tree.grant(path.as_ref(), access));
    }
    for path in crate::configuration::public("/etc".as_ref()) {
        _ = tree.grant(&path, Access::Read);
    }
    // The program may find its terminal's name, and open /dev/tty if that is its stdin anyway.
    for terminal in [stdin(), stdout(), stderr()]
        .iter()
        .filter(|fd| fd.is_terminal())
    {
        if let Ok(name) = fs::read_link(proc_fd_path(terminal)) {
            _ = tree.grant(&name, Access::None);
        }
    }
    if tcgetsid(stdin()).is_ok()
        && fcntl_getfl(stdin()).is_ok_and(|flags| flags.contains(OFlags::RDWR))
    {
        _ = tree.grant("/dev/tty".as_ref(), Access::Device);
    }
    ["/dev/tty", "/dev/pts"].map(|path| tree.grant(path.as_ref(), Access::None).ok())
}

fn add_overlays(tree: &mut Tree, grants: &Grants) -> Result<Option<Store>> {
    let mut roots = Vec::new();
    for path in &grants.overlay {
        let root = fs::read_dir(path).and_then(|_| path.canonicalize());
        roots.push((root.map_err(|error| refusal("overlay", path, error))?, path));
    }
    if roots.is_empty() {
        return Ok(None);
    }
    let store = Store::create(
        grants
            .changes
            .as_deref()
            .context("an overlay needs a store for its changes")?,
    )?;
    roots.sort();
    roots.dedup_by(|a, b| a.0 == b.0);
    // If two overlap, adding the overlay has more to say.
    let is_own =
        |root: &Path| (roots.iter()).any(|it| it.0.starts_with(root) || root.starts_with(&it.0));
    if let Some(other) = store.changed_roots(is_own)?.first() {
        bail!(
            "the store {} has changes to {}, which this run does not overlay; apply or discard \
             them, or name another store",
            quoted(&store.path),
            quoted(other)
        );
    }
    for (root, path) in roots {
        let mut add = || {
            let rule = tree.add_overlay(Overlay::new(store.layers(&root)?)?);
            let node = tree.add_rule(&path::absolute(path)?, rule)?;
            anyhow::ensure!(!tree.is_proc(node), "it is in /proc");
            Ok(())
        };
        add().with_context(|| format!("cannot overlay {}", quoted(path)))?;
    }
    Ok(Some(store))
}
