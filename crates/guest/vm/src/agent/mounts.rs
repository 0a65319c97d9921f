//! The guest's file tree: the host's root, with the guest's own mounts on top.

use std::env;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::fs::{chroot, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{self, MountFlags, UnmountFlags};

use crate::job::Job;
use crate::qemu::{ROOT_TAG, rw_tag};

/// In the initramfs: the host's root with nothing on top.
const HOST: &str = "/host";
/// In the initramfs: the tree that becomes the root.
const GUEST: &str = "/guest";

/// The largest message that the virtio transport carries is 125 pages.
const NINE_P: &str = "trans=virtio,version=9p2000.L,msize=512000";
/// The kernel's `MAXSYMLINKS`.
const MAX_LINKS: u32 = 40;

/// Mount point, type and options, with parents first.
const OWN_MOUNTS: &[(&str, &str, &str)] = &[
    ("/proc", "proc", ""),
    ("/sys", "sysfs", ""),
    ("/dev", "devtmpfs", ""),
    ("/dev/pts", "devpts", "gid=5,mode=620,ptmxmode=666"),
    ("/dev/shm", "tmpfs", "mode=1777"),
    ("/run", "tmpfs", "mode=755"),
    ("/tmp", "tmpfs", "mode=1777,size=90%,nr_inodes=0"),
];

/// Mount point and type. sysfs has the mount point if the kernel has the type.
const OPTIONAL_MOUNTS: &[(&str, &str)] = &[
    ("/sys/fs/bpf", "bpf"),
    ("/sys/fs/cgroup", "cgroup2"),
    ("/sys/kernel/debug", "debugfs"),
    ("/sys/kernel/tracing", "tracefs"),
];

const DEVICE_LINKS: &[(&str, &str)] = &[
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// Mounts /dev in the initramfs, for the ports.
pub fn mount_devices() -> Result<()> {
    mount_new(
        "devtmpfs",
        "/dev".as_ref(),
        "devtmpfs",
        MountFlags::empty(),
        "",
    )
}

pub fn enter_host_root(job: &Job) -> Result<()> {
    let writable = MountFlags::empty();
    mount_new(
        ROOT_TAG,
        HOST.as_ref(),
        "9p",
        MountFlags::RDONLY,
        &format!("{NINE_P},cache=loose"),
    )?;
    fs::create_dir(GUEST)?;
    mount::mount_bind(HOST, GUEST)?;

    for &(dir, kind, options) in OWN_MOUNTS {
        if kind == "tmpfs" && job.cwd == Path::new(dir) {
            mount_overlay(dir, options)?;
        } else {
            mount_new(kind, &under(GUEST, dir), kind, writable, options)?;
        }
    }
    for &(dir, kind) in OPTIONAL_MOUNTS {
        if under(GUEST, dir).exists() {
            mount_new(kind, &under(GUEST, dir), kind, writable, "")?;
        }
    }
    for &(link, target) in DEVICE_LINKS {
        symlink(target, under(GUEST, link))?;
    }

    for path in [&job.cwd].into_iter().chain(&job.programs) {
        bind_host_path(path)
            .with_context(|| format!("cannot show {} in the guest", path.display()))?;
    }
    for (index, dir) in job.rw.iter().enumerate() {
        // The least caching that allows shared, writable mappings.
        mount_new(
            &rw_tag(index),
            &under(GUEST, dir),
            "9p",
            writable,
            &format!("{NINE_P},cache=mmap"),
        )?;
    }

    // A plain chroot would forbid user namespaces and pivot_root().
    mount::unmount(HOST, UnmountFlags::DETACH)?;
    env::set_current_dir(GUEST)?;
    mount::mount_move(".", "/").context("cannot move the new root into place")?;
    Ok(chroot(".")?)
}

fn under(root: &str, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    Path::new(root).join(path.strip_prefix("/").unwrap_or(path))
}

fn mount_new(source: &str, dir: &Path, kind: &str, flags: MountFlags, options: &str) -> Result<()> {
    let attempt = || {
        fs::create_dir_all(dir)?;
        anyhow::Ok(mount::mount(
            source,
            dir,
            kind,
            flags,
            CString::new(options)?.as_c_str(),
        )?)
    };
    attempt().with_context(|| format!("cannot mount {kind} on {}", dir.display()))
}

/// For a working directory that is also one of the guest's scratch folders: the
/// host's files show through, and changes go to a tmpfs.
fn mount_overlay(dir: &str, tmpfs_options: &str) -> Result<()> {
    let flags = MountFlags::empty();
    mount_new("tmpfs", "/scratch".as_ref(), "tmpfs", flags, tmpfs_options)?;
    fs::create_dir("/scratch/upper")?;
    fs::create_dir("/scratch/work")?;
    fs::set_permissions("/scratch/upper", fs::metadata("/scratch")?.permissions())?;
    let options = format!("lowerdir={HOST}{dir},upperdir=/scratch/upper,workdir=/scratch/work");
    mount_new("overlay", &under(GUEST, dir), "overlay", flags, &options)
}

/// Makes `path` lead where it does on the host, if the guest's own mounts hide it.
///
/// Only the last name is bound. The folders and symlinks on the way are made
/// anew, so its neighbours stay hidden. A path that leads nowhere is left alone.
fn bind_host_path(path: &Path) -> Result<()> {
    let mut at = PathBuf::from("/");
    let mut rest = path.to_owned();
    let mut links = 0;
    loop {
        let mut components = rest.components();
        match components.next() {
            None => return Ok(()),
            Some(Component::ParentDir) => _ = at.pop(),
            Some(component) => at.push(component),
        }
        rest = components.as_path().to_owned();
        if at.starts_with("/proc") || at.starts_with("/sys") {
            return Ok(());
        }

        let (host, guest) = (under(HOST, &at), under(GUEST, &at));
        let Ok(metadata) = host.symlink_metadata() else {
            return Ok(());
        };
        let hidden = guest.symlink_metadata().is_err();
        if metadata.is_symlink() {
            let target = host.read_link()?;
            if hidden {
                symlink(&target, &guest)?;
            }
            links += 1;
            if links > MAX_LINKS {
                return Ok(());
            }
            at.pop();
            rest = target.join(rest);
        } else if hidden {
            if metadata.is_dir() {
                fs::create_dir(&guest)?;
            } else {
                File::create(&guest)?;
            }
            if rest.as_os_str().is_empty() {
                mount::mount_bind(&host, &guest)?;
            }
        }
    }
}
