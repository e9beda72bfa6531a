//! Rounds of operations from a seed.

use super::model::{Content, FILES, FOLDERS, Operation, Section, TOP};

const ROUND: usize = 6;

pub struct Generator {
    random: fastrand::Rng,
    count: u32,
    /// The last tag that was meant for each file, which an edit expects.
    tags: [u32; FILES.len()],
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), count: 0, tags: [0; FILES.len()] }
    }

    /// Commands act on the top files, each in one system call. They can see the steps of a `write_file`
    /// and be seen by those of a listing, so a round with commands keeps these two to the folders.
    pub fn round(&mut self) -> Vec<Operation> {
        let (has_commands, hot) = (self.random.bool(), self.random.usize(..FILES.len()));
        (0..ROUND).map(|_| self.operation(has_commands, hot)).collect()
    }

    /// About half of a round's file calls are for its `hot` file.
    fn operation(&mut self, has_commands: bool, hot: usize) -> Operation {
        let file = if self.random.bool() { hot } else { self.random.usize(..FILES.len()) };
        let (top, folder) = (self.random.usize(..TOP), self.random.usize(..FOLDERS.len()));
        match self.random.u8(..if has_commands { 40 } else { 29 }) {
            0..6 => Operation::Upload(file, self.content(file)),
            6..9 => {
                let file = if has_commands && file < TOP { file + TOP } else { file };
                Operation::Write(file, self.content(file))
            }
            9..12 => Operation::Download(file),
            12..15 => Operation::Read(file),
            15..17 => Operation::Remove(file),
            17..22 => self.patch(file),
            22 => Operation::MakeFolder(folder),
            23 => Operation::RemoveFolder(folder),
            24 => Operation::RemoveAll(folder),
            25..27 => Operation::List((has_commands || self.random.bool()).then_some(folder)),
            27..29 => Operation::Save,
            29..34 => Operation::Cat(top),
            34..39 => Operation::Move(top, (top + self.random.usize(1..TOP)) % TOP),
            _ => Operation::Unlink(top),
        }
    }

    fn patch(&mut self, file: usize) -> Operation {
        let mut sections = vec![self.section(file)];
        if self.random.bool() {
            let other = (file + self.random.usize(1..FILES.len())) % FILES.len();
            sections.push(self.section(other));
        }
        if self.random.u8(..3) == 0 {
            sections.push(Section::Impossible);
        }
        Operation::Patch(sections)
    }

    fn section(&mut self, file: usize) -> Section {
        match self.random.u8(..4) {
            0 => Section::Create(file, self.content(file)),
            1 => Section::Delete(file),
            _ => Section::Edit { file, old: self.tags[file], new: self.content(file).tag },
        }
    }

    fn content(&mut self, file: usize) -> Content {
        self.count += 1;
        self.tags[file] = self.count;
        Content { tag: self.count, body: self.count }
    }
}
