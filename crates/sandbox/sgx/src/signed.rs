//! A signed manifest. Beside `NAME` lie `NAME.sig`, the SIGSTRUCT, and `NAME.pins`, the files
//! that went into the measurement. Nothing believes the second: with a false line in it,
//! the measurement is not the signed one. It is there to say by name what has changed.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use limen_policy::{Manifest, quoted};
use limen_protocol::enclave::{Config, Term};
use sgx_isa::Sigstruct;
use sha2::{Digest, Sha256};

use crate::{Hash, IMAGE, Key, Layout, Terms, View, hex, pins, scripts, sign};

/// Fixed, so that the measurement does not depend on the signer's machine.
const DEFAULT_THREADS: u32 = 16;

/// An enclave that a manifest describes, with its signature.
pub struct Signed {
    /// The manifest, without any flags.
    pub manifest: Manifest,
    /// What was measured beside the image.
    pub terms: Terms,
    /// Its pages.
    pub layout: Layout,
    /// The SIGSTRUCT.
    pub signature: Sigstruct,
    /// The files that the program has.
    pub view: View,
}

fn beside(manifest: &Path, ending: &str) -> PathBuf {
    [manifest.as_os_str(), ending.as_ref()]
        .join(".".as_ref())
        .into()
}

fn read(file: &Path) -> Result<(Manifest, PathBuf, Hash)> {
    let manifest = Manifest::load(file)?;
    ensure!(
        file.is_file(),
        "a signed manifest must be a regular file, and {} is not",
        quoted(file)
    );
    let program = manifest.enclave.program.clone();
    let program = program.with_context(|| {
        format!(
            "{} names no program: add program = \"/PATH\" under [enclave]",
            quoted(file)
        )
    })?;
    Ok((manifest, program, Sha256::digest(fs::read(file)?).into()))
}

fn terms(manifest: &Manifest, program: &Path, hash: &Hash, view: &View) -> Result<Terms> {
    let enclave = &manifest.enclave;
    let mut terms = Terms::new(
        enclave.size,
        enclave.vprocs.unwrap_or(DEFAULT_THREADS) as usize,
    )?;
    terms.signals = enclave.signals;
    (terms.product, terms.security_version) = (enclave.product, enclave.security_version);
    terms.insecure = (Config::DEBUG * u64::from(enclave.is_debug))
        | (Config::ARGUMENTS * u64::from(enclave.takes_any_arguments));
    terms.add(Term::Manifest, &[hash]);
    crate::secrets::add_terms(manifest, &mut terms)?;
    terms.add(Term::Argument, &[program.as_os_str().as_bytes()]);
    for argument in &enclave.arguments {
        terms.add(Term::Argument, &[argument.as_bytes()]);
    }
    for (name, value) in &manifest.environment {
        match value {
            Some(value) => terms.add(Term::Variable, &[name.as_bytes(), b"=", value.as_bytes()]),
            None => terms.add(Term::Passed, &[name.as_bytes()]),
        }
    }
    // So a manifest that has moved, and now means other files, no longer has this measurement.
    let granted = pins::grants(manifest).map(|it| it.0);
    for path in granted.chain(&enclave.pin).chain(&enclave.directory) {
        terms.add(Term::Manifest, &[path.as_os_str().as_bytes()]);
    }
    terms.add(Term::Directory, &[view.directory.as_os_str().as_bytes()]);
    for (path, entry) in &view.entries {
        let mut record = Vec::new();
        entry.encode(path.as_os_str().as_bytes(), |part| {
            record.extend_from_slice(part)
        });
        terms.add(Term::Entry, &[&record]);
    }
    Ok(terms)
}

/// The list's first lines.
fn heading(manifest: &Hash) -> [String; 2] {
    [
        format!("{}  image", hex(&Sha256::digest(IMAGE))),
        format!("{}  manifest", hex(manifest)),
    ]
}

/// Replaces a file whole or not at all.
fn save(file: &Path, bytes: &[u8]) -> Result<()> {
    let write = || -> Result<_> {
        let mut new = tempfile::Builder::new();
        let new = new.permissions(Permissions::from_mode(0o666));
        let mut new = new.tempfile_in(std::path::absolute(file)?.with_file_name(""))?;
        new.write_all(bytes)?;
        Ok(new.persist(file).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", quoted(file)))
}

/// Pins, measures and signs, and writes the two files. Also gives a line for each thing that
/// weakens the enclave.
pub fn sign_manifest(file: &Path, key: &Key) -> Result<(Signed, Vec<String>)> {
    let (manifest, program, hash) = read(file)?;
    let folder = std::path::absolute(file)?
        .with_file_name("")
        .canonicalize()?;
    let real = folder.join(file.file_name().unwrap_or_default());
    let outputs = ["pins", "sig"].map(|ending| beside(&real, ending));
    let view = pins::find(&program, &manifest, &folder, &outputs)?;
    let start = manifest.enclave.directory.as_ref().unwrap_or(&folder);
    let open_folders = scripts::check(&view, start, &program, &manifest.enclave.arguments)?;
    let terms = terms(&manifest, &program, &hash, &view)?;
    let mut weaknesses = terms.weaknesses();
    weaknesses.extend(open_folders.iter().map(|folder| {
        format!(
            "the host can put modules beside a pinned script in {}; pin the whole folder",
            quoted(folder)
        )
    }));
    let layout = Layout::new(IMAGE, &terms)?;
    let signature = sign(&layout, key)?;
    crate::require_signer(&signature, manifest.enclave.mrsigner)
        .context("the key is not the one that enclave.mrsigner names")?;
    let mut list = (heading(&hash).join("\n") + "\n").into_bytes();
    list.extend(view.list());
    save(&beside(file, "pins"), &list)?;
    save(&beside(file, "sig"), signature.as_ref())?;
    let signed = Signed {
        manifest,
        terms,
        layout,
        signature,
        view,
    };
    Ok((signed, weaknesses))
}

impl Signed {
    /// Reads what [`sign_manifest`] wrote. The enclave itself checks each pinned file as it opens it.
    pub fn load(file: &Path) -> Result<Self> {
        let (manifest, program, hash) = read(file)?;
        let again = format!("limen sign --manifest {} --key KEY", quoted(file));
        let [list_file, signature_file] = ["pins", "sig"].map(|ending| beside(file, ending));
        let [signature, list] = [&signature_file, &list_file].map(|file| {
            fs::read(file)
                .with_context(|| format!("cannot read {} (made by {again})", quoted(file)))
        });
        let damaged = |file: &Path| format!("{} is damaged; sign again: {again}", quoted(file));
        let signature =
            Sigstruct::try_copy_from(&signature?).with_context(|| damaged(&signature_file))?;
        let list = list?;
        let mut lines = list
            .split(|byte| b"\r\n".contains(byte))
            .filter(|it| !it.is_empty());
        let names = [
            "the enclave's image, which is part of limen,".into(),
            format!("the manifest {}", quoted(file)),
        ];
        for (expected, name) in heading(&hash).into_iter().zip(names) {
            let line = lines.next().with_context(|| damaged(&list_file))?;
            ensure!(
                line == expected.as_bytes(),
                "{name} has changed since it was signed; sign again: {again}"
            );
        }
        let view = View::parse(lines).with_context(|| damaged(&list_file))?;
        let terms = terms(&manifest, &program, &hash, &view)?;
        let layout = Layout::new(IMAGE, &terms)?;
        crate::signature::verify(&signature).with_context(|| damaged(&signature_file))?;
        ensure!(
            layout.measure()? == signature.enclavehash,
            "{} does not list what was signed, or the manifest has moved; sign again: {again}",
            quoted(&list_file)
        );
        Ok(Self {
            manifest,
            terms,
            layout,
            signature,
            view,
        })
    }
}
