//! What the databases of dpkg and ucf say that packages shipped.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub(super) const STATUS: &str = "/var/lib/dpkg/status";
const INFO: &str = "/var/lib/dpkg/info";
const UCF_REGISTRY: &str = "/var/lib/ucf/registry";
/// The rest of a longer file is ignored.
const MAX_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub(super) struct Database {
    /// Each with the MD5 of the version that its package shipped.
    conffiles: HashMap<PathBuf, String>,
    /// The files that ucf copied from a template.
    managed: HashSet<PathBuf>,
    /// The MD5 of each file of the packages that use ucf.
    templates: HashSet<String>,
    /// What packages put in `/usr` other than regular files: their links and folders.
    pub links_and_folders: HashSet<PathBuf>,
    /// What they put in `/var`.
    pub state: HashSet<PathBuf>,
}

impl Database {
    pub fn read() -> io::Result<Self> {
        let mut database = Self { conffiles: conffiles(&read(STATUS.as_ref())?), ..Self::default() };
        let registry = read(UCF_REGISTRY.as_ref()).unwrap_or_default();
        let mut ucf_packages = HashSet::new();
        for (package, path) in registry.lines().filter_map(|line| line.split_once(char::is_whitespace)) {
            ucf_packages.insert(without_architecture(package));
            database.managed.insert(path.trim().into());
        }
        for entry in fs::read_dir(INFO)? {
            let name = entry?.file_name();
            let Some(package) = name.to_str().and_then(|name| name.strip_suffix(".list")) else { continue };
            // A package may have no sums, or be on its way out.
            let [list, sums] = ["list", "md5sums"]
                .map(|kind| read(&Path::new(INFO).join(format!("{package}.{kind}"))).unwrap_or_default());
            let sums = || sums.lines().filter_map(|line| Some((line.get(..32)?, line.get(34..)?)));
            if ucf_packages.contains(without_architecture(package)) {
                database.templates.extend(sums().map(|(md5, _)| md5.to_owned()));
            }
            let regular: HashSet<_> = sums().map(|(_, path)| path).collect();
            let others =
                list.lines().filter(|path| path.starts_with("/usr/") && !regular.contains(&path[1..]));
            database.links_and_folders.extend(others.map(PathBuf::from));
            database.state.extend(list.lines().filter(|path| path.starts_with("/var/")).map(PathBuf::from));
        }
        Ok(database)
    }

    /// Whether a package put a file there, whatever it holds now.
    pub fn lists(&self, path: &Path) -> bool {
        self.conffiles.contains_key(path) || self.managed.contains(path)
    }

    pub fn shipped(&self, path: &Path, md5: &str) -> bool {
        self.conffiles.get(path).is_some_and(|shipped| shipped == md5)
            || self.managed.contains(path) && self.templates.contains(md5)
    }
}

/// The lines of each `Conffiles` field are ` PATH MD5`, and then perhaps flags.
fn conffiles(status: &str) -> HashMap<PathBuf, String> {
    let fields = status.split("\nConffiles:\n").skip(1);
    let lines = fields.flat_map(|rest| rest.lines().map_while(|line| line.strip_prefix(' ')));
    let entries = lines.filter_map(|line| {
        line.trim_end_matches(" remove-on-upgrade").trim_end_matches(" obsolete").rsplit_once(' ')
    });
    entries.map(|(path, md5)| (path.into(), md5.into())).collect()
}

fn without_architecture(package: &str) -> &str {
    package.split_once(':').map_or(package, |(name, _)| name)
}

fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}
