//! What each operation does when it runs alone, and the search for an order that explains a round.

use std::collections::{BTreeMap, HashSet};

use stockade::ErrorCode::{self, AlreadyExists, InvalidRequest, NotAFolder, NotEmpty, NotFound};

pub const FILES: [&str; 6] = ["f", "g", "h", "d/i", "d/j", "d/e/k"];
/// How many of them are in no folder.
pub const TOP: usize = 3;
/// Each is inside the one before.
pub const FOLDERS: [&str; 2] = ["d", "d/e"];
/// An empty file that is always there.
pub const FIXED: &str = "z";

/// A file's content. A patch changes its first line, `tag`, and keeps the rest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Content {
    pub tag: u32,
    pub body: u32,
}

impl Content {
    /// Some are longer than a socket's buffer, so that their streams stay open.
    pub fn bytes(self) -> Vec<u8> {
        let count = if self.body.is_multiple_of(16) { 40_000 } else { self.body as usize % 5 };
        format!("{}\n{}.{}\n", self.tag, self.body, format!("{:08}", self.body).repeat(count)).into()
    }

    /// `None` for bytes that nobody wrote.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (tag, rest) = str::from_utf8(bytes).ok()?.split_once('\n')?;
        let content = Self { tag: tag.parse().ok()?, body: rest.split_once('.')?.0.parse().ok()? };
        (content.bytes() == bytes).then_some(content)
    }
}

/// The numbers are places in [`FILES`] or [`FOLDERS`].
#[derive(Debug, Clone)]
pub enum Operation {
    Upload(usize, Content),
    Write(usize, Content),
    Download(usize),
    Read(usize),
    Remove(usize),
    Patch(Vec<Section>),
    MakeFolder(usize),
    RemoveFolder(usize),
    RemoveAll(usize),
    /// Of the workspace itself, or of a folder.
    List(Option<usize>),
    Save,
    Cat(usize),
    Move(usize, usize),
    Unlink(usize),
}

#[derive(Debug, Clone, Copy)]
pub enum Section {
    Create(usize, Content),
    Edit {
        file: usize,
        old: u32,
        new: u32,
    },
    Delete(usize),
    /// Makes many files and then one beneath [`FIXED`], which fails only once all others are in place. So
    /// the patch is half done for long.
    Impossible,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Answer {
    Done,
    Failed(ErrorCode),
    Bytes(Option<Content>),
    Names(Vec<String>),
    Tree(BTreeMap<String, Option<Content>>),
}

/// An operation that began and ended at these ticks of one counter.
#[derive(Debug)]
pub struct Record {
    pub operation: Operation,
    pub answer: Answer,
    pub began: u64,
    pub ended: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct State {
    files: [Option<Content>; FILES.len()],
    /// How many of [`FOLDERS`] exist.
    folders: usize,
}

/// How many folders lead to a file.
fn depth(file: usize) -> usize {
    [0, 0, 0, 1, 1, 2][file]
}

impl State {
    fn apply(&mut self, operation: &Operation) -> Result<Answer, ErrorCode> {
        use Operation::*;
        match *operation {
            Upload(file, content) | Write(file, content) => self.put(file, content),
            Download(file) | Read(file) | Cat(file) => {
                return Ok(Answer::Bytes(Some(self.files[file].ok_or(NotFound)?)));
            }
            Remove(file) | Unlink(file) => _ = self.files[file].take().ok_or(NotFound)?,
            Move(from, to) => self.files[to] = Some(self.files[from].take().ok_or(NotFound)?),
            Patch(ref sections) => *self = self.patched(sections)?,
            MakeFolder(folder) => self.folders = self.folders.max(folder + 1),
            RemoveFolder(folder) | RemoveAll(folder) | List(Some(folder)) if folder >= self.folders => {
                return Err(NotFound);
            }
            RemoveFolder(folder) if !self.is_empty(folder) => return Err(NotEmpty),
            RemoveFolder(folder) | RemoveAll(folder) => {
                (0..FILES.len())
                    .filter(|file| depth(*file) > folder)
                    .for_each(|file| self.files[file] = None);
                self.folders = folder;
            }
            List(folder) => {
                let start = folder.map_or(String::new(), |folder| format!("{}/", FOLDERS[folder]));
                let inside =
                    self.tree().into_keys().filter_map(|path| Some(path.strip_prefix(&start)?.into()));
                return Ok(Answer::Names(inside.filter(|name: &String| !name.contains('/')).collect()));
            }
            Save => return Ok(Answer::Tree(self.tree())),
        }
        Ok(Answer::Done)
    }

    fn put(&mut self, file: usize, content: Content) {
        self.files[file] = Some(content);
        self.folders = self.folders.max(depth(file));
    }

    fn is_empty(&self, folder: usize) -> bool {
        self.folders == folder + 1 && (0..FILES.len()).all(|n| depth(n) <= folder || self.files[n].is_none())
    }

    fn patched(mut self, sections: &[Section]) -> Result<Self, ErrorCode> {
        for section in sections {
            match *section {
                Section::Create(file, _) if self.files[file].is_some() => return Err(AlreadyExists),
                Section::Create(file, content) => self.put(file, content),
                Section::Edit { file, old, new } => match self.files[file].as_mut().ok_or(NotFound)? {
                    content if content.tag == old => content.tag = new,
                    _ => return Err(InvalidRequest),
                },
                Section::Delete(file) => _ = self.files[file].take().ok_or(NotFound)?,
                Section::Impossible => return Err(NotAFolder),
            }
        }
        for section in sections {
            let Section::Delete(file) = *section else { continue };
            for folder in (0..depth(file)).rev() {
                if self.is_empty(folder) {
                    self.folders = folder;
                }
            }
        }
        Ok(self)
    }

    fn tree(&self) -> BTreeMap<String, Option<Content>> {
        let files = FILES.into_iter().zip(self.files).filter(|(_, content)| content.is_some());
        let others = FOLDERS[..self.folders].iter().chain([&FIXED]).map(|path| (*path, None));
        files.chain(others).map(|(path, content)| (path.into(), content)).collect()
    }
}

/// Every state that a round can have left, from any of `before`. An order must give each operation its
/// answer, and put it after all that ended before it began.
pub fn explain(before: &HashSet<State>, round: &[Record]) -> HashSet<State> {
    let mut reached: HashSet<(u32, State)> = before.iter().map(|state| (0, *state)).collect();
    for _ in round {
        let mut next = HashSet::new();
        for (done, state) in reached {
            let left = || round.iter().enumerate().filter(move |(place, _)| done & 1 << place == 0);
            let first_end = left().map(|(_, record)| record.ended).min().unwrap();
            for (place, record) in left().filter(|(_, record)| record.began < first_end) {
                let mut after = state;
                if after.apply(&record.operation).unwrap_or_else(Answer::Failed) == record.answer {
                    next.insert((done | 1 << place, after));
                }
            }
        }
        reached = next;
    }
    reached.into_iter().map(|(_, state)| state).collect()
}
