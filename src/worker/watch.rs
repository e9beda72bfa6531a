//! The worker's end of `watch`: it turns inotify's events into changes to paths beneath one folder.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, BufWriter, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{Dir, FileType, OFlags};
use rustix::io::{Errno, retry_on_intr};

use crate::fs::open::{PathResolver, proc_fd_path};
use crate::fs::paths;
use crate::fs::stream::{BUFFER, TransferError};
use crate::fs::temp_file::is_hidden_name;
use crate::wire::files::{WatchEventKind, WatchReport, frame_of};
use crate::{Error, ErrorCode};

/// Neither opening nor reading, which would show what other sandboxes do with a shared file.
const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::EXCL_UNLINK);
/// For the watched folders' paths, and the kernel's record of each.
const MAX_BYTES: usize = 24 << 20;
const BYTES_PER_WATCH: usize = 1024;
/// The kernel's usual `max_queued_events`. It bounds one turn, so that a flood does not keep a request waiting.
const MAX_EVENTS_AT_ONCE: usize = 16 << 10;

struct Watcher<'a> {
    stream: BufWriter<&'a UnixStream>,
    inotify: &'a OwnedFd,
    top: &'a Path,
    is_recursive: bool,
    /// By watch descriptor, and relative to `top`.
    folders: HashMap<i32, PathBuf>,
    bytes: usize,
    /// inotify's cookie for the rename that last put an upload in place.
    upload: Option<u32>,
}

/// It ends when the stream does.
pub(super) fn serve(mut stream: &UnixStream, top: &Path, is_recursive: bool) -> Result<(), TransferError> {
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(failed(top))?;
    let mut watcher = Watcher {
        stream: BufWriter::with_capacity(BUFFER, stream),
        inotify: &inotify,
        top,
        is_recursive,
        folders: HashMap::new(),
        bytes: 0,
        upload: None,
    };
    PathResolver::GUEST.listing(top).map_err(|cause| Error::file("watch", top, cause))?;
    watcher.add_tree(PathBuf::new(), false)?;
    stream.write_all(&[0])?;
    loop {
        let mut sources = [PollFd::new(stream, PollFlags::IN), PollFd::new(&inotify, PollFlags::IN)];
        retry_on_intr(|| poll(&mut sources, None)).map_err(io::Error::from)?;
        let is_asked = !sources[0].revents().is_empty();
        if is_asked && stream.read(&mut [0])? == 0 {
            return Ok(());
        }
        watcher.send_waiting()?;
        if is_asked {
            watcher.send(&WatchReport::CaughtUp)?;
        }
        watcher.stream.flush()?;
    }
}

fn failed(top: &Path) -> impl Fn(Errno) -> Error {
    move |cause| match cause {
        Errno::NOSPC | Errno::MFILE => {
            Error::new(ErrorCode::OverQuota, format!("cannot watch {top:?}: there are too many watches"))
                .with_hint("Watch fewer folders")
        }
        _ => Error::file("watch", top, cause),
    }
}

impl Watcher<'_> {
    /// For a folder that `is_new`, what was made in it before its watch began is reported too.
    fn add_tree(&mut self, start: PathBuf, is_new: bool) -> Result<(), TransferError> {
        let mut unvisited = vec![start];
        while let Some(path) = unvisited.pop() {
            paths::check_limits(&self.top.join(&path))?;
            // It may be gone by now, or unreadable.
            let Ok(folder) = self.open(&path) else { continue };
            let id =
                inotify::add_watch(self.inotify, proc_fd_path(&folder), EVENTS).map_err(failed(self.top))?;
            self.forget(id);
            self.bytes += cost(&path);
            self.folders.insert(id, path.clone());
            let entries = self.is_recursive.then(|| Dir::read_from(&folder).ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                if name == "." || name == ".." || is_hidden_name(name) {
                    continue;
                }
                if is_new {
                    self.send_created(&path.join(name))?;
                }
                if matches!(entry.file_type(), FileType::Directory | FileType::Unknown) {
                    unvisited.push(path.join(name));
                }
                if self.bytes + unvisited.len() * cost(&path) > MAX_BYTES {
                    return Err(failed(self.top)(Errno::NOSPC).into());
                }
            }
            if self.bytes > MAX_BYTES {
                return Err(failed(self.top)(Errno::NOSPC).into());
            }
        }
        Ok(())
    }

    /// Beneath the top, no link is followed. The top is not kept open, or its removal would go unreported.
    fn open(&self, path: &Path) -> io::Result<std::fs::File> {
        let top = PathResolver::GUEST.handle(self.top, OFlags::DIRECTORY)?;
        PathResolver::beneath(&top).listing(&Path::new(".").join(path))
    }

    fn look_up(&self, path: &Path) -> io::Result<std::fs::Metadata> {
        PathResolver::GUEST.handle(&self.top.join(path), OFlags::NOFOLLOW)?.metadata()
    }

    fn forget(&mut self, id: i32) {
        self.bytes -= self.folders.remove(&id).map_or(0, |path| cost(&path));
    }

    fn send_waiting(&mut self) -> Result<(), TransferError> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(self.inotify, &mut buffer);
        let mut count = 0;
        while count < MAX_EVENTS_AT_ONCE || !events.is_buffer_empty() {
            match events.next() {
                Ok(event) => self.translate(&event)?,
                Err(Errno::AGAIN) => break,
                Err(cause) => return Err(failed(self.top)(cause).into()),
            }
            count += 1;
        }
        Ok(())
    }

    fn translate(&mut self, event: &inotify::Event<'_>) -> Result<(), TransferError> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.stream.flush()?;
            let why =
                format!("changes beneath {:?} came faster than they were taken, so some are lost", self.top);
            return Err(Error::new(ErrorCode::OverQuota, why).with_hint("Start another watch").into());
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.forget(event.wd());
        }
        let Some((folder, name)) = self.folders.get(&event.wd()).zip(event.file_name()) else {
            return Ok(());
        };
        let name = OsStr::from_bytes(name.to_bytes());
        if is_hidden_name(name) {
            self.upload = flags.contains(ReadFlags::MOVED_FROM).then(|| event.cookie()).or(self.upload);
            return Ok(());
        }
        let (path, is_tree) = (folder.join(name), self.is_recursive && flags.contains(ReadFlags::ISDIR));
        // The kernel calls a file with no name, such as an upload, `#INODE`. `EXCL_UNLINK` hides only its writes.
        if name.as_bytes().strip_prefix(b"#").is_some_and(|rest| rest.iter().all(u8::is_ascii_digit))
            && flags.intersects(ReadFlags::MODIFY | ReadFlags::ATTRIB)
            && self.look_up(&path).is_err()
        {
            return Ok(());
        }
        let kind = match flags {
            _ if flags.contains(ReadFlags::MOVED_TO) && self.upload == Some(event.cookie()) => {
                WatchEventKind::Written
            }
            _ if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) => {
                match flags.contains(ReadFlags::CREATE) {
                    true => self.send_created(&path)?,
                    false => self.send(&WatchReport::Event(path.clone().into(), WatchEventKind::Created))?,
                }
                return if is_tree { self.add_tree(path, true) } else { Ok(()) };
            }
            _ if flags.contains(ReadFlags::MOVED_FROM) => {
                if is_tree {
                    self.remove_tree(&path);
                }
                WatchEventKind::Renamed
            }
            _ if flags.contains(ReadFlags::DELETE) => WatchEventKind::Removed,
            _ if flags.contains(ReadFlags::MODIFY) => WatchEventKind::Written,
            _ => WatchEventKind::AttributesChanged,
        };
        self.send(&WatchReport::Event(path.into(), kind))
    }

    /// For a folder that has moved, perhaps out of the top.
    fn remove_tree(&mut self, top: &Path) {
        let beneath = self.folders.iter().filter(|(_, path)| path.starts_with(top));
        for id in Vec::from_iter(beneath.map(|(id, _)| *id)) {
            // It fails only if the folder is gone, and the watch with it.
            let _ = inotify::remove_watch(self.inotify, id);
            self.forget(id);
        }
    }

    /// An upload appears with its content, so inotify reports no write for it.
    fn send_created(&mut self, path: &Path) -> Result<(), TransferError> {
        self.send(&WatchReport::Event(path.into(), WatchEventKind::Created))?;
        if self.look_up(path).is_ok_and(|found| found.is_file() && found.len() > 0) {
            self.send(&WatchReport::Event(path.into(), WatchEventKind::Written))?;
        }
        Ok(())
    }

    fn send(&mut self, report: &WatchReport) -> Result<(), TransferError> {
        if let WatchReport::Event(path, _) = report {
            paths::check_limits(path.as_ref())?;
        }
        Ok(self.stream.write_all(&frame_of(Some(report))?)?)
    }
}

fn cost(path: &Path) -> usize {
    BYTES_PER_WATCH + path.as_os_str().len()
}
