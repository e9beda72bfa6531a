// Written by record.py. Do not edit it to make a change compile.

mod Builder {
    fn call_build(a0: stockade::Builder) { crate::resolves_to::<stockade::Result<stockade::Stockade>>(stockade::Builder::build(a0)); }
    fn call_cgroup_parent(a0: stockade::Builder, a1: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Builder = stockade::Builder::cgroup_parent(a0, a1); }
    fn call_defined_languages(a0: &stockade::Builder) { let _: stockade::Result<std::vec::Vec<stockade::Language>> = stockade::Builder::defined_languages(a0); }
    fn call_helper(a0: stockade::Builder, a1: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Builder = stockade::Builder::helper(a0, a1); }
    fn call_languages(a0: stockade::Builder, a1: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Builder = stockade::Builder::languages(a0, a1); }
    fn call_may_move_process(a0: stockade::Builder, a1: bool) { let _: stockade::Builder = stockade::Builder::may_move_process(a0, a1); }
    fn call_package_cache(a0: stockade::Builder, a1: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Builder = stockade::Builder::package_cache(a0, a1); }
    fn call_pool(a0: stockade::Builder, a1: stockade::Pool) { let _: stockade::Builder = stockade::Builder::pool(a0, a1); }
    fn call_uid_range(a0: stockade::Builder, a1: std::ops::Range<u32>) { let _: stockade::Builder = stockade::Builder::uid_range(a0, a1); }
    fn call_without(a0: stockade::Builder, a1: stockade::Layer) { let _: stockade::Builder = stockade::Builder::without(a0, a1); }
    fn traits() where stockade::Builder: std::clone::Clone, stockade::Builder: std::default::Default, stockade::Builder: std::fmt::Debug, stockade::Builder: std::marker::Send, stockade::Builder: std::marker::Sync, stockade::Builder: std::marker::Unpin, stockade::Builder: std::panic::RefUnwindSafe, stockade::Builder: std::panic::UnwindSafe {}
}
mod Cell {
    fn call_new(a0: impl std::convert::Into<std::string::String>) { let _: stockade::Cell = stockade::Cell::new(a0); }
    fn call_timeout(a0: stockade::Cell, a1: std::time::Duration) { let _: stockade::Cell = stockade::Cell::timeout(a0, a1); }
    fn traits() where stockade::Cell: std::clone::Clone, stockade::Cell: std::convert::From<&'static str>, stockade::Cell: std::convert::From<std::string::String>, stockade::Cell: std::fmt::Debug, stockade::Cell: std::marker::Send, stockade::Cell: std::marker::Sync, stockade::Cell: std::marker::Unpin, stockade::Cell: std::panic::RefUnwindSafe, stockade::Cell: std::panic::UnwindSafe {}
}
mod CellOutput {
    fn call_notes(a0: &stockade::CellOutput, a1: &stockade::Policy) { let _: std::vec::Vec<stockade::Note> = stockade::CellOutput::notes(a0, a1); }
    fn call_success(a0: &stockade::CellOutput) { let _: bool = stockade::CellOutput::success(a0); }
    fn field_denials(it: stockade::CellOutput) { let _: &std::vec::Vec<stockade::Denial> = &it.denials; }
    fn field_displays(it: stockade::CellOutput) { let _: &std::vec::Vec<stockade::Rich> = &it.displays; }
    fn field_duration(it: stockade::CellOutput) { let _: &std::time::Duration = &it.duration; }
    fn field_error(it: stockade::CellOutput) { let _: &std::option::Option<stockade::Exception> = &it.error; }
    fn field_exit_code(it: stockade::CellOutput) { let _: &std::option::Option<i32> = &it.exit_code; }
    fn field_files(it: stockade::CellOutput) { let _: &std::vec::Vec<std::string::String> = &it.files; }
    fn field_limits_hit(it: stockade::CellOutput) { let _: &std::vec::Vec<stockade::Limit> = &it.limits_hit; }
    fn field_state_lost(it: stockade::CellOutput) { let _: &bool = &it.state_lost; }
    fn field_status(it: stockade::CellOutput) { let _: &stockade::CellStatus = &it.status; }
    fn field_stderr(it: stockade::CellOutput) { let _: &stockade::Output = &it.stderr; }
    fn field_stdout(it: stockade::CellOutput) { let _: &stockade::Output = &it.stdout; }
    fn field_truncated(it: stockade::CellOutput) { let _: &bool = &it.truncated; }
    fn field_value(it: stockade::CellOutput) { let _: &std::option::Option<stockade::Rich> = &it.value; }
    fn traits() where stockade::CellOutput: serde::ser::Serialize, stockade::CellOutput: std::clone::Clone, stockade::CellOutput: std::cmp::PartialEq, stockade::CellOutput: std::fmt::Debug, stockade::CellOutput: std::marker::Send, stockade::CellOutput: std::marker::Sync, stockade::CellOutput: std::marker::Unpin, stockade::CellOutput: std::panic::RefUnwindSafe, stockade::CellOutput: std::panic::UnwindSafe {}
}
mod CellStatus {
    fn traits() where stockade::CellStatus: serde::ser::Serialize, stockade::CellStatus: std::clone::Clone, stockade::CellStatus: std::cmp::Eq, stockade::CellStatus: std::cmp::PartialEq, stockade::CellStatus: std::fmt::Debug, stockade::CellStatus: std::hash::Hash, stockade::CellStatus: std::marker::Copy, stockade::CellStatus: std::marker::Send, stockade::CellStatus: std::marker::Sync, stockade::CellStatus: std::marker::Unpin, stockade::CellStatus: std::panic::RefUnwindSafe, stockade::CellStatus: std::panic::UnwindSafe {}
    fn variant_CpuLimit() { let _: stockade::CellStatus = stockade::CellStatus::CpuLimit; }
    fn variant_Died() { let _: stockade::CellStatus = stockade::CellStatus::Died; }
    fn variant_Error() { let _: stockade::CellStatus = stockade::CellStatus::Error; }
    fn variant_MemoryLimit() { let _: stockade::CellStatus = stockade::CellStatus::MemoryLimit; }
    fn variant_Ok() { let _: stockade::CellStatus = stockade::CellStatus::Ok; }
    fn variant_OutputLimit() { let _: stockade::CellStatus = stockade::CellStatus::OutputLimit; }
    fn variant_TimedOut() { let _: stockade::CellStatus = stockade::CellStatus::TimedOut; }
}
mod CgroupVersion {
    fn traits() where stockade::CgroupVersion: serde::de::DeserializeOwned, stockade::CgroupVersion: serde::ser::Serialize, stockade::CgroupVersion: std::clone::Clone, stockade::CgroupVersion: std::cmp::Eq, stockade::CgroupVersion: std::cmp::PartialEq, stockade::CgroupVersion: std::fmt::Debug, stockade::CgroupVersion: std::hash::Hash, stockade::CgroupVersion: std::marker::Copy, stockade::CgroupVersion: std::marker::Send, stockade::CgroupVersion: std::marker::Sync, stockade::CgroupVersion: std::marker::Unpin, stockade::CgroupVersion: std::panic::RefUnwindSafe, stockade::CgroupVersion: std::panic::UnwindSafe {}
    fn variant_V1() { let _: stockade::CgroupVersion = stockade::CgroupVersion::V1; }
    fn variant_V2() { let _: stockade::CgroupVersion = stockade::CgroupVersion::V2; }
}
mod Change {
    fn field_from(it: stockade::Change) { let _: &std::option::Option<std::path::PathBuf> = &it.from; }
    fn field_kind(it: stockade::Change) { let _: &stockade::ChangeKind = &it.kind; }
    fn field_path(it: stockade::Change) { let _: &std::path::PathBuf = &it.path; }
    fn traits() where stockade::Change: std::clone::Clone, stockade::Change: std::cmp::Eq, stockade::Change: std::cmp::PartialEq, stockade::Change: std::fmt::Debug, stockade::Change: std::marker::Send, stockade::Change: std::marker::Sync, stockade::Change: std::marker::Unpin, stockade::Change: std::panic::RefUnwindSafe, stockade::Change: std::panic::UnwindSafe {}
}
mod ChangeKind {
    fn traits() where stockade::ChangeKind: serde::de::DeserializeOwned, stockade::ChangeKind: serde::ser::Serialize, stockade::ChangeKind: std::clone::Clone, stockade::ChangeKind: std::cmp::Eq, stockade::ChangeKind: std::cmp::PartialEq, stockade::ChangeKind: std::fmt::Debug, stockade::ChangeKind: std::hash::Hash, stockade::ChangeKind: std::marker::Copy, stockade::ChangeKind: std::marker::Send, stockade::ChangeKind: std::marker::Sync, stockade::ChangeKind: std::marker::Unpin, stockade::ChangeKind: std::panic::RefUnwindSafe, stockade::ChangeKind: std::panic::UnwindSafe {}
    fn variant_Created() { let _: stockade::ChangeKind = stockade::ChangeKind::Created; }
    fn variant_Deleted() { let _: stockade::ChangeKind = stockade::ChangeKind::Deleted; }
    fn variant_Modified() { let _: stockade::ChangeKind = stockade::ChangeKind::Modified; }
    fn variant_Renamed() { let _: stockade::ChangeKind = stockade::ChangeKind::Renamed; }
}
mod Child {
    fn call_cancel(a0: &stockade::Child) { let _: () = stockade::Child::cancel(a0); }
    fn call_next_event(a0: &mut stockade::Child) { crate::resolves_to::<std::option::Option<stockade::Event>>(stockade::Child::next_event(a0)); }
    fn call_resize(a0: &stockade::Child, a1: u16, a2: u16) { let _: () = stockade::Child::resize(a0, a1, a2); }
    fn call_signal(a0: &stockade::Child, a1: i32) { let _: stockade::Result<()> = stockade::Child::signal(a0, a1); }
    fn call_wait(a0: stockade::Child) { crate::resolves_to::<stockade::Result<stockade::ExecOutput>>(stockade::Child::wait(a0)); }
    fn field_stdin(it: stockade::Child) { let _: &std::option::Option<stockade::ChildStdin> = &it.stdin; }
    fn traits() where stockade::Child: std::fmt::Debug, stockade::Child: std::marker::Send, stockade::Child: std::marker::Sync, stockade::Child: std::marker::Unpin, stockade::Child: std::panic::RefUnwindSafe, stockade::Child: std::panic::UnwindSafe {}
}
mod ChildStdin {
    fn call_write(a0: &stockade::ChildStdin, a1: impl std::convert::AsRef<[u8]> + Send) { crate::resolves_to::<stockade::Result<()>>(stockade::ChildStdin::write(a0, a1)); }
    fn traits() where stockade::ChildStdin: std::fmt::Debug, stockade::ChildStdin: std::marker::Send, stockade::ChildStdin: std::marker::Sync, stockade::ChildStdin: std::marker::Unpin, stockade::ChildStdin: std::panic::RefUnwindSafe, stockade::ChildStdin: std::panic::UnwindSafe {}
}
mod Chunk {
    fn call_bytes(a0: &stockade::Chunk) { let _: &[u8] = stockade::Chunk::bytes(a0); }
    fn call_text(a0: &stockade::Chunk) { let _: std::borrow::Cow<'_, str> = stockade::Chunk::text(a0); }
    fn traits() where stockade::Chunk: std::clone::Clone, stockade::Chunk: std::cmp::Eq, stockade::Chunk: std::cmp::PartialEq, stockade::Chunk: std::fmt::Debug, stockade::Chunk: std::marker::Send, stockade::Chunk: std::marker::Sync, stockade::Chunk: std::marker::Unpin, stockade::Chunk: std::panic::RefUnwindSafe, stockade::Chunk: std::panic::UnwindSafe {}
}
mod Command {
    fn call_arg(a0: stockade::Command, a1: impl std::convert::AsRef<std::ffi::OsStr>) { let _: stockade::Command = stockade::Command::arg(a0, a1); }
    fn call_args(a0: stockade::Command, a1: impl std::iter::IntoIterator<Item = impl std::convert::AsRef<std::ffi::OsStr>>) { let _: stockade::Command = stockade::Command::args(a0, a1); }
    fn call_cwd(a0: stockade::Command, a1: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Command = stockade::Command::cwd(a0, a1); }
    fn call_env(a0: stockade::Command, a1: impl std::convert::AsRef<std::ffi::OsStr>, a2: impl std::convert::AsRef<std::ffi::OsStr>) { let _: stockade::Command = stockade::Command::env(a0, a1, a2); }
    fn call_env_remove(a0: stockade::Command, a1: impl std::convert::AsRef<std::ffi::OsStr>) { let _: stockade::Command = stockade::Command::env_remove(a0, a1); }
    fn call_limits(a0: stockade::Command, a1: stockade::Limits) { let _: stockade::Command = stockade::Command::limits(a0, a1); }
    fn call_new(a0: impl std::convert::AsRef<std::ffi::OsStr>) { let _: stockade::Command = stockade::Command::new(a0); }
    fn call_packages(a0: stockade::Command, a1: impl std::iter::IntoIterator<Item = impl std::convert::Into<std::string::String>>) { let _: stockade::Command = stockade::Command::packages(a0, a1); }
    fn call_shell(a0: impl std::convert::AsRef<std::ffi::OsStr>) { let _: stockade::Command = stockade::Command::shell(a0); }
    fn call_stdin(a0: stockade::Command, a1: impl std::convert::Into<std::vec::Vec<u8>>) { let _: stockade::Command = stockade::Command::stdin(a0, a1); }
    fn call_terminal(a0: stockade::Command, a1: u16, a2: u16) { let _: stockade::Command = stockade::Command::terminal(a0, a1, a2); }
    fn traits() where stockade::Command: std::clone::Clone, stockade::Command: std::fmt::Debug, stockade::Command: std::marker::Send, stockade::Command: std::marker::Sync, stockade::Command: std::marker::Unpin, stockade::Command: std::panic::RefUnwindSafe, stockade::Command: std::panic::UnwindSafe, stockade::Task: std::convert::From<stockade::Command> {}
}
mod Denial {
    fn field_count(it: stockade::Denial) { let _: &u64 = &it.count; }
    fn field_kind(it: stockade::Denial) { let _: &stockade::DenialKind = &it.kind; }
    fn field_name(it: stockade::Denial) { let _: &std::string::String = &it.name; }
    fn traits() where stockade::Denial: serde::ser::Serialize, stockade::Denial: std::clone::Clone, stockade::Denial: std::cmp::Eq, stockade::Denial: std::cmp::PartialEq, stockade::Denial: std::fmt::Debug, stockade::Denial: std::marker::Send, stockade::Denial: std::marker::Sync, stockade::Denial: std::marker::Unpin, stockade::Denial: std::panic::RefUnwindSafe, stockade::Denial: std::panic::UnwindSafe {}
}
mod DenialKind {
    fn traits() where stockade::DenialKind: serde::de::DeserializeOwned, stockade::DenialKind: serde::ser::Serialize, stockade::DenialKind: std::clone::Clone, stockade::DenialKind: std::cmp::Eq, stockade::DenialKind: std::cmp::PartialEq, stockade::DenialKind: std::fmt::Debug, stockade::DenialKind: std::hash::Hash, stockade::DenialKind: std::marker::Copy, stockade::DenialKind: std::marker::Send, stockade::DenialKind: std::marker::Sync, stockade::DenialKind: std::marker::Unpin, stockade::DenialKind: std::panic::RefUnwindSafe, stockade::DenialKind: std::panic::UnwindSafe {}
    fn variant_Network() { let _: stockade::DenialKind = stockade::DenialKind::Network; }
    fn variant_Syscall() { let _: stockade::DenialKind = stockade::DenialKind::Syscall; }
}
mod DirEntry {
    fn field_kind(it: stockade::DirEntry) { let _: &stockade::FileKind = &it.kind; }
    fn field_mode(it: stockade::DirEntry) { let _: &u32 = &it.mode; }
    fn field_modified(it: stockade::DirEntry) { let _: &std::time::SystemTime = &it.modified; }
    fn field_name(it: stockade::DirEntry) { let _: &std::ffi::OsString = &it.name; }
    fn field_size(it: stockade::DirEntry) { let _: &u64 = &it.size; }
    fn traits() where stockade::DirEntry: std::clone::Clone, stockade::DirEntry: std::cmp::Eq, stockade::DirEntry: std::cmp::PartialEq, stockade::DirEntry: std::fmt::Debug, stockade::DirEntry: std::marker::Send, stockade::DirEntry: std::marker::Sync, stockade::DirEntry: std::marker::Unpin, stockade::DirEntry: std::panic::RefUnwindSafe, stockade::DirEntry: std::panic::UnwindSafe {}
}
mod Enforced {
    fn field_cgroup(it: stockade::Enforced) { let _: &std::option::Option<stockade::CgroupVersion> = &it.cgroup; }
    fn field_landlock_abi(it: stockade::Enforced) { let _: &std::option::Option<u32> = &it.landlock_abi; }
    fn field_namespaces(it: stockade::Enforced) { let _: &&'static [&'static str] = &it.namespaces; }
    fn field_seccomp(it: stockade::Enforced) { let _: &bool = &it.seccomp; }
    fn traits() where stockade::Enforced: serde::ser::Serialize, stockade::Enforced: std::clone::Clone, stockade::Enforced: std::cmp::Eq, stockade::Enforced: std::cmp::PartialEq, stockade::Enforced: std::fmt::Debug, stockade::Enforced: std::marker::Send, stockade::Enforced: std::marker::Sync, stockade::Enforced: std::marker::Unpin, stockade::Enforced: std::panic::RefUnwindSafe, stockade::Enforced: std::panic::UnwindSafe {}
}
mod Error {
    fn call_code(a0: &stockade::Error) { let _: stockade::ErrorCode = stockade::Error::code(a0); }
    fn call_layer(a0: &stockade::Error) { let _: std::option::Option<stockade::Layer> = stockade::Error::layer(a0); }
    fn call_new(a0: stockade::ErrorCode, a1: impl std::convert::Into<std::string::String>) { let _: stockade::Error = stockade::Error::new(a0, a1); }
    fn traits() where stockade::Error: serde::de::DeserializeOwned, stockade::Error: serde::ser::Serialize, stockade::Error: std::clone::Clone, stockade::Error: std::cmp::Eq, stockade::Error: std::cmp::PartialEq, stockade::Error: std::error::Error, stockade::Error: std::fmt::Debug, stockade::Error: std::fmt::Display, stockade::Error: std::marker::Send, stockade::Error: std::marker::Sync, stockade::Error: std::marker::Unpin, stockade::Error: std::panic::RefUnwindSafe, stockade::Error: std::panic::UnwindSafe {}
}
mod ErrorCode {
    fn traits() where stockade::ErrorCode: serde::de::DeserializeOwned, stockade::ErrorCode: serde::ser::Serialize, stockade::ErrorCode: std::clone::Clone, stockade::ErrorCode: std::cmp::Eq, stockade::ErrorCode: std::cmp::PartialEq, stockade::ErrorCode: std::fmt::Debug, stockade::ErrorCode: std::hash::Hash, stockade::ErrorCode: std::marker::Copy, stockade::ErrorCode: std::marker::Send, stockade::ErrorCode: std::marker::Sync, stockade::ErrorCode: std::marker::Unpin, stockade::ErrorCode: std::panic::RefUnwindSafe, stockade::ErrorCode: std::panic::UnwindSafe {}
    fn variant_AlreadyExists() { let _: stockade::ErrorCode = stockade::ErrorCode::AlreadyExists; }
    fn variant_Internal() { let _: stockade::ErrorCode = stockade::ErrorCode::Internal; }
    fn variant_InvalidPolicy() { let _: stockade::ErrorCode = stockade::ErrorCode::InvalidPolicy; }
    fn variant_InvalidRequest() { let _: stockade::ErrorCode = stockade::ErrorCode::InvalidRequest; }
    fn variant_IsAFolder() { let _: stockade::ErrorCode = stockade::ErrorCode::IsAFolder; }
    fn variant_LanguageUnavailable() { let _: stockade::ErrorCode = stockade::ErrorCode::LanguageUnavailable; }
    fn variant_LayerUnavailable() { let _: stockade::ErrorCode = stockade::ErrorCode::LayerUnavailable; }
    fn variant_NotAFolder() { let _: stockade::ErrorCode = stockade::ErrorCode::NotAFolder; }
    fn variant_NotEmpty() { let _: stockade::ErrorCode = stockade::ErrorCode::NotEmpty; }
    fn variant_NotExecutable() { let _: stockade::ErrorCode = stockade::ErrorCode::NotExecutable; }
    fn variant_NotFound() { let _: stockade::ErrorCode = stockade::ErrorCode::NotFound; }
    fn variant_OverQuota() { let _: stockade::ErrorCode = stockade::ErrorCode::OverQuota; }
    fn variant_PermissionDenied() { let _: stockade::ErrorCode = stockade::ErrorCode::PermissionDenied; }
    fn variant_ProgramNotFound() { let _: stockade::ErrorCode = stockade::ErrorCode::ProgramNotFound; }
    fn variant_TooLarge() { let _: stockade::ErrorCode = stockade::ErrorCode::TooLarge; }
    fn variant_Unauthorized() { let _: stockade::ErrorCode = stockade::ErrorCode::Unauthorized; }
    fn variant_Unavailable() { let _: stockade::ErrorCode = stockade::ErrorCode::Unavailable; }
}
mod Event {
    fn traits() where stockade::Event: std::clone::Clone, stockade::Event: std::cmp::Eq, stockade::Event: std::cmp::PartialEq, stockade::Event: std::fmt::Debug, stockade::Event: std::marker::Send, stockade::Event: std::marker::Sync, stockade::Event: std::marker::Unpin, stockade::Event: std::panic::RefUnwindSafe, stockade::Event: std::panic::UnwindSafe {}
    fn variant_Stderr() { let _: fn(stockade::Chunk) -> stockade::Event = stockade::Event::Stderr; }
    fn variant_Stdout() { let _: fn(stockade::Chunk) -> stockade::Event = stockade::Event::Stdout; }
}
mod Exception {
    fn field_frames(it: stockade::Exception) { let _: &std::vec::Vec<stockade::Frame> = &it.frames; }
    fn field_message(it: stockade::Exception) { let _: &std::string::String = &it.message; }
    fn field_name(it: stockade::Exception) { let _: &std::string::String = &it.name; }
    fn field_traceback(it: stockade::Exception) { let _: &std::string::String = &it.traceback; }
    fn traits() where stockade::Exception: serde::ser::Serialize, stockade::Exception: std::clone::Clone, stockade::Exception: std::cmp::Eq, stockade::Exception: std::cmp::PartialEq, stockade::Exception: std::default::Default, stockade::Exception: std::fmt::Debug, stockade::Exception: std::marker::Send, stockade::Exception: std::marker::Sync, stockade::Exception: std::marker::Unpin, stockade::Exception: std::panic::RefUnwindSafe, stockade::Exception: std::panic::UnwindSafe {}
}
mod ExecOutput {
    fn call_notes(a0: &stockade::ExecOutput, a1: &stockade::Policy) { let _: std::vec::Vec<stockade::Note> = stockade::ExecOutput::notes(a0, a1); }
    fn call_success(a0: &stockade::ExecOutput) { let _: bool = stockade::ExecOutput::success(a0); }
    fn call_with_base64(a0: &stockade::ExecOutput) { fn is(_: impl serde::ser::Serialize) {} is(stockade::ExecOutput::with_base64(a0)); }
    fn field_compile(it: stockade::ExecOutput) { let _: &std::option::Option<std::boxed::Box<stockade::ExecOutput>> = &it.compile; }
    fn field_denials(it: stockade::ExecOutput) { let _: &std::vec::Vec<stockade::Denial> = &it.denials; }
    fn field_duration(it: stockade::ExecOutput) { let _: &std::time::Duration = &it.duration; }
    fn field_enforced(it: stockade::ExecOutput) { let _: &stockade::Enforced = &it.enforced; }
    fn field_exit_code(it: stockade::ExecOutput) { let _: &i32 = &it.exit_code; }
    fn field_limits_hit(it: stockade::ExecOutput) { let _: &std::vec::Vec<stockade::Limit> = &it.limits_hit; }
    fn field_signal(it: stockade::ExecOutput) { let _: &std::option::Option<i32> = &it.signal; }
    fn field_stage(it: stockade::ExecOutput) { let _: &stockade::Stage = &it.stage; }
    fn field_status(it: stockade::ExecOutput) { let _: &stockade::Status = &it.status; }
    fn field_stderr(it: stockade::ExecOutput) { let _: &stockade::Output = &it.stderr; }
    fn field_stdout(it: stockade::ExecOutput) { let _: &stockade::Output = &it.stdout; }
    fn field_timed_out(it: stockade::ExecOutput) { let _: &bool = &it.timed_out; }
    fn field_usage(it: stockade::ExecOutput) { let _: &stockade::Usage = &it.usage; }
    fn traits() where stockade::ExecOutput: serde::ser::Serialize, stockade::ExecOutput: std::clone::Clone, stockade::ExecOutput: std::cmp::PartialEq, stockade::ExecOutput: std::fmt::Debug, stockade::ExecOutput: std::marker::Send, stockade::ExecOutput: std::marker::Sync, stockade::ExecOutput: std::marker::Unpin, stockade::ExecOutput: std::panic::RefUnwindSafe, stockade::ExecOutput: std::panic::UnwindSafe {}
}
mod FileKind {
    fn traits() where stockade::FileKind: serde::de::DeserializeOwned, stockade::FileKind: serde::ser::Serialize, stockade::FileKind: std::clone::Clone, stockade::FileKind: std::cmp::Eq, stockade::FileKind: std::cmp::PartialEq, stockade::FileKind: std::fmt::Debug, stockade::FileKind: std::hash::Hash, stockade::FileKind: std::marker::Copy, stockade::FileKind: std::marker::Send, stockade::FileKind: std::marker::Sync, stockade::FileKind: std::marker::Unpin, stockade::FileKind: std::panic::RefUnwindSafe, stockade::FileKind: std::panic::UnwindSafe {}
    fn variant_File() { let _: stockade::FileKind = stockade::FileKind::File; }
    fn variant_Folder() { let _: stockade::FileKind = stockade::FileKind::Folder; }
    fn variant_Link() { let _: stockade::FileKind = stockade::FileKind::Link; }
    fn variant_Other() { let _: stockade::FileKind = stockade::FileKind::Other; }
}
mod FileReader {
    fn call_next_chunk(a0: &mut stockade::FileReader) { crate::resolves_to::<stockade::Result<std::option::Option<std::vec::Vec<u8>>>>(stockade::FileReader::next_chunk(a0)); }
    fn call_size(a0: &stockade::FileReader) { let _: u64 = stockade::FileReader::size(a0); }
    fn traits() where stockade::FileReader: std::fmt::Debug, stockade::FileReader: std::marker::Send, stockade::FileReader: std::marker::Sync, stockade::FileReader: std::marker::Unpin, stockade::FileReader: std::panic::RefUnwindSafe, stockade::FileReader: std::panic::UnwindSafe {}
}
mod FileWriter {
    fn call_finish(a0: stockade::FileWriter) { crate::resolves_to::<stockade::Result<()>>(stockade::FileWriter::finish(a0)); }
    fn call_write(a0: &mut stockade::FileWriter, a1: impl std::convert::AsRef<[u8]> + Send) { crate::resolves_to::<stockade::Result<()>>(stockade::FileWriter::write(a0, a1)); }
    fn traits() where stockade::FileWriter: std::fmt::Debug, stockade::FileWriter: std::marker::Send, stockade::FileWriter: std::marker::Sync, stockade::FileWriter: std::marker::Unpin {}
}
mod Frame {
    fn field_code(it: stockade::Frame) { let _: &std::string::String = &it.code; }
    fn field_file(it: stockade::Frame) { let _: &std::string::String = &it.file; }
    fn field_function(it: stockade::Frame) { let _: &std::string::String = &it.function; }
    fn field_line(it: stockade::Frame) { let _: &u32 = &it.line; }
    fn traits() where stockade::Frame: serde::ser::Serialize, stockade::Frame: std::clone::Clone, stockade::Frame: std::cmp::Eq, stockade::Frame: std::cmp::PartialEq, stockade::Frame: std::fmt::Debug, stockade::Frame: std::marker::Send, stockade::Frame: std::marker::Sync, stockade::Frame: std::marker::Unpin, stockade::Frame: std::panic::RefUnwindSafe, stockade::Frame: std::panic::UnwindSafe {}
}
mod Interpreter {
    fn call_restart(a0: &stockade::Interpreter) { crate::resolves_to::<()>(stockade::Interpreter::restart(a0)); }
    fn call_run(a0: &stockade::Interpreter, a1: impl std::convert::Into<stockade::Cell> + Send) { crate::resolves_to::<stockade::Result<stockade::CellOutput>>(stockade::Interpreter::run(a0, a1)); }
    fn traits() where stockade::Interpreter: std::clone::Clone, stockade::Interpreter: std::fmt::Debug, stockade::Interpreter: std::marker::Send, stockade::Interpreter: std::marker::Sync, stockade::Interpreter: std::marker::Unpin {}
}
mod Language {
    fn call_aliases(a0: &stockade::Language) { let _: &[std::string::String] = stockade::Language::aliases(a0); }
    fn call_check_packages(a0: &stockade::Language, a1: impl std::iter::IntoIterator<Item = impl std::convert::Into<std::string::String>>) { let _: stockade::Result<()> = stockade::Language::check_packages(a0, a1); }
    fn call_extensions(a0: &stockade::Language) { let _: &[std::string::String] = stockade::Language::extensions(a0); }
    fn call_is_compiled(a0: &stockade::Language) { let _: bool = stockade::Language::is_compiled(a0); }
    fn call_locate(a0: &stockade::Language) { let _: stockade::Result<&std::path::Path> = stockade::Language::locate(a0); }
    fn call_name(a0: &stockade::Language) { let _: &str = stockade::Language::name(a0); }
    fn traits() where stockade::Language: std::clone::Clone, stockade::Language: std::fmt::Debug, stockade::Language: std::marker::Send, stockade::Language: std::marker::Sync, stockade::Language: std::marker::Unpin, stockade::Language: std::panic::RefUnwindSafe, stockade::Language: std::panic::UnwindSafe {}
}
mod Layer {
    fn traits() where stockade::Layer: serde::de::DeserializeOwned, stockade::Layer: serde::ser::Serialize, stockade::Layer: std::clone::Clone, stockade::Layer: std::cmp::Eq, stockade::Layer: std::cmp::PartialEq, stockade::Layer: std::fmt::Debug, stockade::Layer: std::fmt::Display, stockade::Layer: std::hash::Hash, stockade::Layer: std::marker::Copy, stockade::Layer: std::marker::Send, stockade::Layer: std::marker::Sync, stockade::Layer: std::marker::Unpin, stockade::Layer: std::panic::RefUnwindSafe, stockade::Layer: std::panic::UnwindSafe {}
    fn variant_Cgroup() { let _: stockade::Layer = stockade::Layer::Cgroup; }
    fn variant_Identity() { let _: stockade::Layer = stockade::Layer::Identity; }
    fn variant_Landlock() { let _: stockade::Layer = stockade::Layer::Landlock; }
    fn variant_Namespaces() { let _: stockade::Layer = stockade::Layer::Namespaces; }
    fn variant_Root() { let _: stockade::Layer = stockade::Layer::Root; }
    fn variant_Seccomp() { let _: stockade::Layer = stockade::Layer::Seccomp; }
}
mod Limit {
    fn traits() where stockade::Limit: serde::de::DeserializeOwned, stockade::Limit: serde::ser::Serialize, stockade::Limit: std::clone::Clone, stockade::Limit: std::cmp::Eq, stockade::Limit: std::cmp::PartialEq, stockade::Limit: std::fmt::Debug, stockade::Limit: std::hash::Hash, stockade::Limit: std::marker::Copy, stockade::Limit: std::marker::Send, stockade::Limit: std::marker::Sync, stockade::Limit: std::marker::Unpin, stockade::Limit: std::panic::RefUnwindSafe, stockade::Limit: std::panic::UnwindSafe {}
    fn variant_Disk() { let _: stockade::Limit = stockade::Limit::Disk; }
    fn variant_Memory() { let _: stockade::Limit = stockade::Limit::Memory; }
    fn variant_Output() { let _: stockade::Limit = stockade::Limit::Output; }
    fn variant_Processes() { let _: stockade::Limit = stockade::Limit::Processes; }
}
mod Limits {
    fn call_cpu_time(a0: stockade::Limits, a1: std::time::Duration) { let _: stockade::Limits = stockade::Limits::cpu_time(a0, a1); }
    fn call_cpus(a0: stockade::Limits, a1: f64) { let _: stockade::Limits = stockade::Limits::cpus(a0, a1); }
    fn call_disk(a0: stockade::Limits, a1: u64) { let _: stockade::Limits = stockade::Limits::disk(a0, a1); }
    fn call_memory(a0: stockade::Limits, a1: u64) { let _: stockade::Limits = stockade::Limits::memory(a0, a1); }
    fn call_narrowed(a0: &stockade::Limits, a1: &stockade::Limits) { let _: stockade::Result<stockade::Limits> = stockade::Limits::narrowed(a0, a1); }
    fn call_new() { let _: stockade::Limits = stockade::Limits::new(); }
    fn call_on_output_limit(a0: stockade::Limits, a1: stockade::OnOutputLimit) { let _: stockade::Limits = stockade::Limits::on_output_limit(a0, a1); }
    fn call_output(a0: stockade::Limits, a1: u64) { let _: stockade::Limits = stockade::Limits::output(a0, a1); }
    fn call_processes(a0: stockade::Limits, a1: u32) { let _: stockade::Limits = stockade::Limits::processes(a0, a1); }
    fn call_set(a0: stockade::Limits, a1: &str, a2: &str) { let _: stockade::Result<stockade::Limits> = stockade::Limits::set(a0, a1, a2); }
    fn call_timeout(a0: stockade::Limits, a1: std::time::Duration) { let _: stockade::Limits = stockade::Limits::timeout(a0, a1); }
    fn field_cpu_time(it: stockade::Limits) { let _: &std::option::Option<std::time::Duration> = &it.cpu_time; }
    fn field_cpus(it: stockade::Limits) { let _: &std::option::Option<f64> = &it.cpus; }
    fn field_disk(it: stockade::Limits) { let _: &std::option::Option<u64> = &it.disk; }
    fn field_memory(it: stockade::Limits) { let _: &std::option::Option<u64> = &it.memory; }
    fn field_on_output_limit(it: stockade::Limits) { let _: &std::option::Option<stockade::OnOutputLimit> = &it.on_output_limit; }
    fn field_output(it: stockade::Limits) { let _: &std::option::Option<u64> = &it.output; }
    fn field_processes(it: stockade::Limits) { let _: &std::option::Option<u32> = &it.processes; }
    fn field_timeout(it: stockade::Limits) { let _: &std::option::Option<std::time::Duration> = &it.timeout; }
    fn traits() where stockade::Limits: serde::de::DeserializeOwned, stockade::Limits: serde::ser::Serialize, stockade::Limits: std::clone::Clone, stockade::Limits: std::cmp::PartialEq, stockade::Limits: std::default::Default, stockade::Limits: std::fmt::Debug, stockade::Limits: std::marker::Copy, stockade::Limits: std::marker::Send, stockade::Limits: std::marker::Sync, stockade::Limits: std::marker::Unpin, stockade::Limits: std::panic::RefUnwindSafe, stockade::Limits: std::panic::UnwindSafe {}
}
mod Manifest {
    fn call_copy(a0: stockade::Manifest, a1: impl std::convert::AsRef<std::path::Path>, a2: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Manifest = stockade::Manifest::copy(a0, a1, a2); }
    fn call_file(a0: stockade::Manifest, a1: impl std::convert::AsRef<std::path::Path>, a2: impl std::convert::Into<std::vec::Vec<u8>>) { let _: stockade::Manifest = stockade::Manifest::file(a0, a1, a2); }
    fn call_folder(a0: stockade::Manifest, a1: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Manifest = stockade::Manifest::folder(a0, a1); }
    fn call_git(a0: stockade::Manifest, a1: impl std::convert::AsRef<std::ffi::OsStr>, a2: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Manifest = stockade::Manifest::git(a0, a1, a2); }
    fn call_git_revision(a0: stockade::Manifest, a1: impl std::convert::AsRef<std::ffi::OsStr>, a2: impl std::convert::AsRef<std::path::Path>, a3: impl std::convert::Into<std::string::String>) { let _: stockade::Manifest = stockade::Manifest::git_revision(a0, a1, a2, a3); }
    fn call_new() { let _: stockade::Manifest = stockade::Manifest::new(); }
    fn traits() where stockade::Manifest: std::clone::Clone, stockade::Manifest: std::default::Default, stockade::Manifest: std::fmt::Debug, stockade::Manifest: std::marker::Send, stockade::Manifest: std::marker::Sync, stockade::Manifest: std::marker::Unpin, stockade::Manifest: std::panic::RefUnwindSafe, stockade::Manifest: std::panic::UnwindSafe {}
}
mod Metadata {
    fn field_kind(it: stockade::Metadata) { let _: &stockade::FileKind = &it.kind; }
    fn field_mode(it: stockade::Metadata) { let _: &u32 = &it.mode; }
    fn field_modified(it: stockade::Metadata) { let _: &std::time::SystemTime = &it.modified; }
    fn field_size(it: stockade::Metadata) { let _: &u64 = &it.size; }
    fn traits() where stockade::Metadata: std::clone::Clone, stockade::Metadata: std::cmp::Eq, stockade::Metadata: std::cmp::PartialEq, stockade::Metadata: std::fmt::Debug, stockade::Metadata: std::marker::Copy, stockade::Metadata: std::marker::Send, stockade::Metadata: std::marker::Sync, stockade::Metadata: std::marker::Unpin, stockade::Metadata: std::panic::RefUnwindSafe, stockade::Metadata: std::panic::UnwindSafe {}
}
mod Note {
    fn call_with_advice(a0: &stockade::Note) { let _: std::string::String = stockade::Note::with_advice(a0); }
    fn field_key(it: stockade::Note) { let _: &std::option::Option<&'static str> = &it.key; }
    fn field_stage(it: stockade::Note) { let _: &stockade::Stage = &it.stage; }
    fn field_text(it: stockade::Note) { let _: &std::string::String = &it.text; }
    fn traits() where stockade::Note: std::clone::Clone, stockade::Note: std::cmp::Eq, stockade::Note: std::cmp::PartialEq, stockade::Note: std::fmt::Debug, stockade::Note: std::marker::Send, stockade::Note: std::marker::Sync, stockade::Note: std::marker::Unpin, stockade::Note: std::panic::RefUnwindSafe, stockade::Note: std::panic::UnwindSafe {}
}
mod OnOutputLimit {
    fn traits() where stockade::OnOutputLimit: serde::ser::Serialize, stockade::OnOutputLimit: std::clone::Clone, stockade::OnOutputLimit: std::cmp::Eq, stockade::OnOutputLimit: std::cmp::PartialEq, stockade::OnOutputLimit: std::fmt::Debug, stockade::OnOutputLimit: std::hash::Hash, stockade::OnOutputLimit: std::marker::Copy, stockade::OnOutputLimit: std::marker::Send, stockade::OnOutputLimit: std::marker::Sync, stockade::OnOutputLimit: std::marker::Unpin, stockade::OnOutputLimit: std::panic::RefUnwindSafe, stockade::OnOutputLimit: std::panic::UnwindSafe {}
    fn variant_Kill() { let _: stockade::OnOutputLimit = stockade::OnOutputLimit::Kill; }
    fn variant_Truncate() { let _: stockade::OnOutputLimit = stockade::OnOutputLimit::Truncate; }
}
mod Output {
    fn call_bytes(a0: &stockade::Output) { let _: &[u8] = stockade::Output::bytes(a0); }
    fn call_halves(a0: &stockade::Output) { let _: (&[u8],&[u8],) = stockade::Output::halves(a0); }
    fn call_is_truncated(a0: &stockade::Output) { let _: bool = stockade::Output::is_truncated(a0); }
    fn call_text(a0: &stockade::Output) { let _: std::borrow::Cow<'_, str> = stockade::Output::text(a0); }
    fn call_written(a0: &stockade::Output) { let _: u64 = stockade::Output::written(a0); }
    fn traits() where stockade::Output: std::clone::Clone, stockade::Output: std::cmp::Eq, stockade::Output: std::cmp::PartialEq, stockade::Output: std::default::Default, stockade::Output: std::fmt::Debug, stockade::Output: std::marker::Send, stockade::Output: std::marker::Sync, stockade::Output: std::marker::Unpin, stockade::Output: std::panic::RefUnwindSafe, stockade::Output: std::panic::UnwindSafe {}
}
mod Policy {
    fn call_allow_host(a0: stockade::Policy, a1: impl std::convert::AsRef<str>) { let _: stockade::Policy = stockade::Policy::allow_host(a0, a1); }
    fn call_allow_private_host(a0: stockade::Policy, a1: impl std::convert::AsRef<str>) { let _: stockade::Policy = stockade::Policy::allow_private_host(a0, a1); }
    fn call_check(a0: &stockade::Policy) { let _: stockade::Result<()> = stockade::Policy::check(a0); }
    fn call_env(a0: stockade::Policy, a1: impl std::convert::Into<std::string::String>, a2: impl std::convert::Into<std::string::String>) { let _: stockade::Policy = stockade::Policy::env(a0, a1, a2); }
    fn call_has_network(a0: &stockade::Policy) { let _: bool = stockade::Policy::has_network(a0); }
    fn call_idle_timeout(a0: stockade::Policy, a1: std::time::Duration) { let _: stockade::Policy = stockade::Policy::idle_timeout(a0, a1); }
    fn call_lifetime(a0: stockade::Policy, a1: std::time::Duration) { let _: stockade::Policy = stockade::Policy::lifetime(a0, a1); }
    fn call_limits(a0: stockade::Policy, a1: stockade::Limits) { let _: stockade::Policy = stockade::Policy::limits(a0, a1); }
    fn call_limits_of(a0: &stockade::Policy, a1: stockade::Stage) { let _: stockade::Limits = stockade::Policy::limits_of(a0, a1); }
    fn call_load(a0: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Result<stockade::Policy> = stockade::Policy::load(a0); }
    fn call_named(a0: &str) { let _: stockade::Result<stockade::Policy> = stockade::Policy::named(a0); }
    fn call_read(a0: stockade::Policy, a1: impl std::convert::AsRef<std::ffi::OsStr>) { let _: stockade::Policy = stockade::Policy::read(a0, a1); }
    fn call_read_at(a0: stockade::Policy, a1: impl std::convert::AsRef<std::path::Path>, a2: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Policy = stockade::Policy::read_at(a0, a1, a2); }
    fn call_stage_limits(a0: stockade::Policy, a1: stockade::Stage, a2: stockade::Limits) { let _: stockade::Policy = stockade::Policy::stage_limits(a0, a1, a2); }
    fn call_write(a0: stockade::Policy, a1: impl std::convert::AsRef<std::ffi::OsStr>) { let _: stockade::Policy = stockade::Policy::write(a0, a1); }
    fn call_write_at(a0: stockade::Policy, a1: impl std::convert::AsRef<std::path::Path>, a2: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Policy = stockade::Policy::write_at(a0, a1, a2); }
    fn traits() where stockade::Policy: serde::ser::Serialize, stockade::Policy: std::clone::Clone, stockade::Policy: std::default::Default, stockade::Policy: std::fmt::Debug, stockade::Policy: std::fmt::Display, stockade::Policy: std::marker::Send, stockade::Policy: std::marker::Sync, stockade::Policy: std::marker::Unpin, stockade::Policy: std::panic::RefUnwindSafe, stockade::Policy: std::panic::UnwindSafe, stockade::Policy: std::str::FromStr {}
}
mod Pool {
    fn call_idle_timeout(a0: stockade::Pool, a1: std::time::Duration) { let _: stockade::Pool = stockade::Pool::idle_timeout(a0, a1); }
    fn call_new() { let _: stockade::Pool = stockade::Pool::new(); }
    fn call_preload(a0: stockade::Pool, a1: impl std::iter::IntoIterator<Item = impl std::convert::Into<std::string::String>>) { let _: stockade::Pool = stockade::Pool::preload(a0, a1); }
    fn call_size(a0: stockade::Pool, a1: usize) { let _: stockade::Pool = stockade::Pool::size(a0, a1); }
    fn traits() where stockade::Pool: std::clone::Clone, stockade::Pool: std::default::Default, stockade::Pool: std::fmt::Debug, stockade::Pool: std::marker::Send, stockade::Pool: std::marker::Sync, stockade::Pool: std::marker::Unpin, stockade::Pool: std::panic::RefUnwindSafe, stockade::Pool: std::panic::UnwindSafe {}
}
mod PoolStats {
    fn field_hits(it: stockade::PoolStats) { let _: &u64 = &it.hits; }
    fn field_misses(it: stockade::PoolStats) { let _: &u64 = &it.misses; }
    fn field_ready(it: stockade::PoolStats) { let _: &usize = &it.ready; }
    fn traits() where stockade::PoolStats: std::clone::Clone, stockade::PoolStats: std::cmp::Eq, stockade::PoolStats: std::cmp::PartialEq, stockade::PoolStats: std::default::Default, stockade::PoolStats: std::fmt::Debug, stockade::PoolStats: std::marker::Copy, stockade::PoolStats: std::marker::Send, stockade::PoolStats: std::marker::Sync, stockade::PoolStats: std::marker::Unpin, stockade::PoolStats: std::panic::RefUnwindSafe, stockade::PoolStats: std::panic::UnwindSafe {}
}
mod Program {
    fn call_arg(a0: stockade::Program, a1: impl std::convert::AsRef<std::ffi::OsStr>) { let _: stockade::Program = stockade::Program::arg(a0, a1); }
    fn call_args(a0: stockade::Program, a1: impl std::iter::IntoIterator<Item = impl std::convert::AsRef<std::ffi::OsStr>>) { let _: stockade::Program = stockade::Program::args(a0, a1); }
    fn call_compile_limits(a0: stockade::Program, a1: stockade::Limits) { let _: stockade::Program = stockade::Program::compile_limits(a0, a1); }
    fn call_cwd(a0: stockade::Program, a1: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Program = stockade::Program::cwd(a0, a1); }
    fn call_env(a0: stockade::Program, a1: impl std::convert::AsRef<std::ffi::OsStr>, a2: impl std::convert::AsRef<std::ffi::OsStr>) { let _: stockade::Program = stockade::Program::env(a0, a1, a2); }
    fn call_env_remove(a0: stockade::Program, a1: impl std::convert::AsRef<std::ffi::OsStr>) { let _: stockade::Program = stockade::Program::env_remove(a0, a1); }
    fn call_from_files(a0: impl std::convert::Into<std::string::String>, a1: impl std::convert::Into<std::path::PathBuf>, a2: stockade::Manifest) { let _: stockade::Program = stockade::Program::from_files(a0, a1, a2); }
    fn call_language(a0: stockade::Program, a1: impl std::convert::Into<std::string::String>) { let _: stockade::Program = stockade::Program::language(a0, a1); }
    fn call_limits(a0: stockade::Program, a1: stockade::Limits) { let _: stockade::Program = stockade::Program::limits(a0, a1); }
    fn call_load(a0: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Result<stockade::Program> = stockade::Program::load(a0); }
    fn call_new(a0: impl std::convert::Into<std::string::String>, a1: impl std::convert::Into<std::vec::Vec<u8>>) { let _: stockade::Program = stockade::Program::new(a0, a1); }
    fn call_packages(a0: stockade::Program, a1: impl std::iter::IntoIterator<Item = impl std::convert::Into<std::string::String>>) { let _: stockade::Program = stockade::Program::packages(a0, a1); }
    fn call_stdin(a0: stockade::Program, a1: impl std::convert::Into<std::vec::Vec<u8>>) { let _: stockade::Program = stockade::Program::stdin(a0, a1); }
    fn call_terminal(a0: stockade::Program, a1: u16, a2: u16) { let _: stockade::Program = stockade::Program::terminal(a0, a1, a2); }
    fn traits() where stockade::Program: std::clone::Clone, stockade::Program: std::fmt::Debug, stockade::Program: std::marker::Send, stockade::Program: std::marker::Sync, stockade::Program: std::marker::Unpin, stockade::Program: std::panic::RefUnwindSafe, stockade::Program: std::panic::UnwindSafe, stockade::Task: std::convert::From<stockade::Program> {}
}
mod Result {
    fn alias<T, E>(it: stockade::Result<T, E>) -> std::result::Result<T, E> { it }
}
mod Rich {
    fn field_html(it: stockade::Rich) { let _: &std::option::Option<std::string::String> = &it.html; }
    fn field_jpeg(it: stockade::Rich) { let _: &std::option::Option<std::vec::Vec<u8>> = &it.jpeg; }
    fn field_json(it: stockade::Rich) { let _: &std::option::Option<std::string::String> = &it.json; }
    fn field_latex(it: stockade::Rich) { let _: &std::option::Option<std::string::String> = &it.latex; }
    fn field_markdown(it: stockade::Rich) { let _: &std::option::Option<std::string::String> = &it.markdown; }
    fn field_png(it: stockade::Rich) { let _: &std::option::Option<std::vec::Vec<u8>> = &it.png; }
    fn field_svg(it: stockade::Rich) { let _: &std::option::Option<std::string::String> = &it.svg; }
    fn field_text(it: stockade::Rich) { let _: &std::string::String = &it.text; }
    fn traits() where stockade::Rich: serde::ser::Serialize, stockade::Rich: std::clone::Clone, stockade::Rich: std::cmp::Eq, stockade::Rich: std::cmp::PartialEq, stockade::Rich: std::default::Default, stockade::Rich: std::fmt::Debug, stockade::Rich: std::marker::Send, stockade::Rich: std::marker::Sync, stockade::Rich: std::marker::Unpin, stockade::Rich: std::panic::RefUnwindSafe, stockade::Rich: std::panic::UnwindSafe {}
}
mod Sandbox {
    fn call_apply_patch(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<[u8]> + Send) { crate::resolves_to::<stockade::Result<std::vec::Vec<stockade::Change>>>(stockade::Sandbox::apply_patch(a0, a1)); }
    fn call_create_file(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<std::path::Path> + Send) { crate::resolves_to::<stockade::Result<stockade::FileWriter>>(stockade::Sandbox::create_file(a0, a1)); }
    fn call_exec(a0: &stockade::Sandbox, a1: impl std::convert::Into<stockade::Task> + Send) { crate::resolves_to::<stockade::Result<stockade::ExecOutput>>(stockade::Sandbox::exec(a0, a1)); }
    fn call_export(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<std::path::Path> + Send) { crate::resolves_to::<stockade::Result<std::vec::Vec<std::path::PathBuf>>>(stockade::Sandbox::export(a0, a1)); }
    fn call_interpreter(a0: &stockade::Sandbox) { let _: stockade::Interpreter = stockade::Sandbox::interpreter(a0); }
    fn call_is_stopped(a0: &stockade::Sandbox) { let _: bool = stockade::Sandbox::is_stopped(a0); }
    fn call_list_dir(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<std::path::Path> + Send) { crate::resolves_to::<stockade::Result<std::vec::Vec<stockade::DirEntry>>>(stockade::Sandbox::list_dir(a0, a1)); }
    fn call_make_dir(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<std::path::Path> + Send) { crate::resolves_to::<stockade::Result<()>>(stockade::Sandbox::make_dir(a0, a1)); }
    fn call_memory_held(a0: &stockade::Sandbox) { crate::resolves_to::<stockade::Result<std::option::Option<u64>>>(stockade::Sandbox::memory_held(a0)); }
    fn call_open_file(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<std::path::Path> + Send) { crate::resolves_to::<stockade::Result<stockade::FileReader>>(stockade::Sandbox::open_file(a0, a1)); }
    fn call_prepare_export(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Result<()> = stockade::Sandbox::prepare_export(a0, a1); }
    fn call_read_file(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<std::path::Path> + Send) { crate::resolves_to::<stockade::Result<std::vec::Vec<u8>>>(stockade::Sandbox::read_file(a0, a1)); }
    fn call_remove(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<std::path::Path> + Send) { crate::resolves_to::<stockade::Result<()>>(stockade::Sandbox::remove(a0, a1)); }
    fn call_remove_all(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<std::path::Path> + Send) { crate::resolves_to::<stockade::Result<()>>(stockade::Sandbox::remove_all(a0, a1)); }
    fn call_seed(a0: &stockade::Sandbox, a1: &stockade::Manifest) { crate::resolves_to::<stockade::Result<()>>(stockade::Sandbox::seed(a0, a1)); }
    fn call_spawn(a0: &stockade::Sandbox, a1: impl std::convert::Into<stockade::Task> + Send) { crate::resolves_to::<stockade::Result<stockade::Child>>(stockade::Sandbox::spawn(a0, a1)); }
    fn call_stat(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<std::path::Path> + Send) { crate::resolves_to::<stockade::Result<stockade::Metadata>>(stockade::Sandbox::stat(a0, a1)); }
    fn call_stop(a0: &stockade::Sandbox) { crate::resolves_to::<()>(stockade::Sandbox::stop(a0)); }
    fn call_stopped(a0: &stockade::Sandbox) { crate::resolves_to::<()>(stockade::Sandbox::stopped(a0)); }
    fn call_write_file(a0: &stockade::Sandbox, a1: impl std::convert::AsRef<std::path::Path> + Send, a2: impl std::convert::AsRef<[u8]> + Send) { crate::resolves_to::<stockade::Result<()>>(stockade::Sandbox::write_file(a0, a1, a2)); }
    fn traits() where stockade::Sandbox: std::clone::Clone, stockade::Sandbox: std::fmt::Debug, stockade::Sandbox: std::marker::Send, stockade::Sandbox: std::marker::Sync, stockade::Sandbox: std::marker::Unpin {}
}
mod Snapshot {
    fn field_created(it: stockade::Snapshot) { let _: &std::time::SystemTime = &it.created; }
    fn field_id(it: stockade::Snapshot) { let _: &std::string::String = &it.id; }
    fn field_size(it: stockade::Snapshot) { let _: &u64 = &it.size; }
    fn traits() where stockade::Snapshot: std::clone::Clone, stockade::Snapshot: std::cmp::Eq, stockade::Snapshot: std::cmp::PartialEq, stockade::Snapshot: std::fmt::Debug, stockade::Snapshot: std::marker::Send, stockade::Snapshot: std::marker::Sync, stockade::Snapshot: std::marker::Unpin, stockade::Snapshot: std::panic::RefUnwindSafe, stockade::Snapshot: std::panic::UnwindSafe {}
}
mod Snapshots {
    fn call_delete(a0: &stockade::Snapshots, a1: &str) { let _: stockade::Result<()> = stockade::Snapshots::delete(a0, a1); }
    fn call_list(a0: &stockade::Snapshots) { let _: stockade::Result<std::vec::Vec<stockade::Snapshot>> = stockade::Snapshots::list(a0); }
    fn call_open(a0: impl std::convert::AsRef<std::path::Path>) { let _: stockade::Result<stockade::Snapshots> = stockade::Snapshots::open(a0); }
    fn call_path(a0: &stockade::Snapshots, a1: &str) { let _: stockade::Result<std::path::PathBuf> = stockade::Snapshots::path(a0, a1); }
    fn call_resume(a0: &stockade::Snapshots, a1: &stockade::Stockade, a2: &stockade::Policy, a3: &str) { crate::resolves_to::<stockade::Result<stockade::Sandbox>>(stockade::Snapshots::resume(a0, a1, a2, a3)); }
    fn call_save(a0: &stockade::Snapshots, a1: &stockade::Sandbox) { crate::resolves_to::<stockade::Result<stockade::Snapshot>>(stockade::Snapshots::save(a0, a1)); }
    fn call_save_within(a0: &stockade::Snapshots, a1: &stockade::Sandbox, a2: u64) { crate::resolves_to::<stockade::Result<stockade::Snapshot>>(stockade::Snapshots::save_within(a0, a1, a2)); }
    fn traits() where stockade::Snapshots: std::clone::Clone, stockade::Snapshots: std::fmt::Debug, stockade::Snapshots: std::marker::Send, stockade::Snapshots: std::marker::Sync, stockade::Snapshots: std::marker::Unpin, stockade::Snapshots: std::panic::RefUnwindSafe, stockade::Snapshots: std::panic::UnwindSafe {}
}
mod Stage {
    fn traits() where stockade::Stage: serde::de::DeserializeOwned, stockade::Stage: serde::ser::Serialize, stockade::Stage: std::clone::Clone, stockade::Stage: std::cmp::Eq, stockade::Stage: std::cmp::PartialEq, stockade::Stage: std::fmt::Debug, stockade::Stage: std::hash::Hash, stockade::Stage: std::marker::Copy, stockade::Stage: std::marker::Send, stockade::Stage: std::marker::Sync, stockade::Stage: std::marker::Unpin, stockade::Stage: std::panic::RefUnwindSafe, stockade::Stage: std::panic::UnwindSafe {}
    fn variant_Compile() { let _: stockade::Stage = stockade::Stage::Compile; }
    fn variant_Install() { let _: stockade::Stage = stockade::Stage::Install; }
    fn variant_Run() { let _: stockade::Stage = stockade::Stage::Run; }
}
mod Status {
    fn traits() where stockade::Status: serde::de::DeserializeOwned, stockade::Status: serde::ser::Serialize, stockade::Status: std::clone::Clone, stockade::Status: std::cmp::Eq, stockade::Status: std::cmp::PartialEq, stockade::Status: std::fmt::Debug, stockade::Status: std::hash::Hash, stockade::Status: std::marker::Copy, stockade::Status: std::marker::Send, stockade::Status: std::marker::Sync, stockade::Status: std::marker::Unpin, stockade::Status: std::panic::RefUnwindSafe, stockade::Status: std::panic::UnwindSafe {}
    fn variant_Cancelled() { let _: stockade::Status = stockade::Status::Cancelled; }
    fn variant_CpuLimit() { let _: stockade::Status = stockade::Status::CpuLimit; }
    fn variant_Exited() { let _: stockade::Status = stockade::Status::Exited; }
    fn variant_MemoryLimit() { let _: stockade::Status = stockade::Status::MemoryLimit; }
    fn variant_OutputLimit() { let _: stockade::Status = stockade::Status::OutputLimit; }
    fn variant_Signaled() { let _: stockade::Status = stockade::Status::Signaled; }
    fn variant_TimedOut() { let _: stockade::Status = stockade::Status::TimedOut; }
}
mod Stockade {
    fn call_builder() { let _: stockade::Builder = stockade::Stockade::builder(); }
    fn call_group(a0: &stockade::Stockade) { let _: stockade::Stockade = stockade::Stockade::group(a0); }
    fn call_install(a0: &stockade::Stockade, a1: &stockade::Policy, a2: &str, a3: impl std::iter::IntoIterator<Item = impl std::convert::Into<std::string::String>> + Send) { crate::resolves_to::<stockade::Result<stockade::Policy>>(stockade::Stockade::install(a0, a1, a2, a3)); }
    fn call_language(a0: &stockade::Stockade, a1: &str) { let _: stockade::Result<&stockade::Language> = stockade::Stockade::language(a0, a1); }
    fn call_language_version(a0: &stockade::Stockade, a1: &str) { crate::resolves_to::<stockade::Result<std::string::String>>(stockade::Stockade::language_version(a0, a1)); }
    fn call_languages(a0: &stockade::Stockade) { let _: &[stockade::Language] = stockade::Stockade::languages(a0); }
    fn call_new() { crate::resolves_to::<stockade::Result<stockade::Stockade>>(stockade::Stockade::new()); }
    fn call_pool_stats(a0: &stockade::Stockade) { let _: stockade::PoolStats = stockade::Stockade::pool_stats(a0); }
    fn call_prepare(a0: &stockade::Stockade, a1: &stockade::Policy, a2: impl std::convert::Into<stockade::Task> + Send) { crate::resolves_to::<stockade::Result<()>>(stockade::Stockade::prepare(a0, a1, a2)); }
    fn call_restrict_to(a0: &stockade::Stockade, a1: &[stockade::Policy]) { crate::resolves_to::<stockade::Result<()>>(stockade::Stockade::restrict_to(a0, a1)); }
    fn call_run(a0: &stockade::Stockade, a1: &stockade::Policy, a2: impl std::convert::Into<stockade::Task> + Send) { crate::resolves_to::<stockade::Result<stockade::ExecOutput>>(stockade::Stockade::run(a0, a1, a2)); }
    fn call_sandbox(a0: &stockade::Stockade, a1: &stockade::Policy) { crate::resolves_to::<stockade::Result<stockade::Sandbox>>(stockade::Stockade::sandbox(a0, a1)); }
    fn call_sandbox_for(a0: &stockade::Stockade, a1: &stockade::Policy, a2: &stockade::Task) { crate::resolves_to::<stockade::Result<stockade::Sandbox>>(stockade::Stockade::sandbox_for(a0, a1, a2)); }
    fn call_shutdown(a0: stockade::Stockade) { crate::resolves_to::<()>(stockade::Stockade::shutdown(a0)); }
    fn call_spawn(a0: &stockade::Stockade, a1: &stockade::Policy, a2: impl std::convert::Into<stockade::Task> + Send) { crate::resolves_to::<stockade::Result<stockade::Child>>(stockade::Stockade::spawn(a0, a1, a2)); }
    fn call_stopped(a0: &stockade::Stockade) { crate::resolves_to::<()>(stockade::Stockade::stopped(a0)); }
    fn call_tenant(a0: &stockade::Stockade, a1: &str) { let _: stockade::Result<stockade::Stockade> = stockade::Stockade::tenant(a0, a1); }
    fn call_waives(a0: &stockade::Stockade, a1: stockade::Layer) { let _: bool = stockade::Stockade::waives(a0, a1); }
    fn traits() where stockade::Stockade: std::clone::Clone, stockade::Stockade: std::fmt::Debug, stockade::Stockade: std::marker::Send, stockade::Stockade: std::marker::Sync, stockade::Stockade: std::marker::Unpin {}
}
mod Task {
    fn traits() where stockade::Task: std::clone::Clone, stockade::Task: std::convert::From<stockade::Command>, stockade::Task: std::convert::From<stockade::Program>, stockade::Task: std::fmt::Debug, stockade::Task: std::marker::Send, stockade::Task: std::marker::Sync, stockade::Task: std::marker::Unpin, stockade::Task: std::panic::RefUnwindSafe, stockade::Task: std::panic::UnwindSafe {}
}
mod Usage {
    fn field_cpu(it: stockade::Usage) { let _: &std::option::Option<std::time::Duration> = &it.cpu; }
    fn field_peak_memory_bytes(it: stockade::Usage) { let _: &std::option::Option<u64> = &it.peak_memory_bytes; }
    fn traits() where stockade::Usage: std::clone::Clone, stockade::Usage: std::cmp::Eq, stockade::Usage: std::cmp::PartialEq, stockade::Usage: std::fmt::Debug, stockade::Usage: std::marker::Copy, stockade::Usage: std::marker::Send, stockade::Usage: std::marker::Sync, stockade::Usage: std::marker::Unpin, stockade::Usage: std::panic::RefUnwindSafe, stockade::Usage: std::panic::UnwindSafe {}
}
#[cfg(feature = "adk")]
mod adk_Backend {
    fn call_new(a0: stockade::Stockade, a1: stockade::Policy) { let _: stockade::adk::Backend = stockade::adk::Backend::new(a0, a1); }
    fn traits() where stockade::adk::Backend: adk_sandbox::backend::SandboxBackend, stockade::adk::Backend: std::clone::Clone, stockade::adk::Backend: std::fmt::Debug, stockade::adk::Backend: std::marker::Send, stockade::adk::Backend: std::marker::Sync, stockade::adk::Backend: std::marker::Unpin {}
}
#[cfg(feature = "adk")]
mod adk_Client {
    fn call_abandon_after(a0: stockade::adk::Client, a1: std::time::Duration) { let _: stockade::adk::Client = stockade::adk::Client::abandon_after(a0, a1); }
    fn call_new(a0: stockade::Stockade, a1: stockade::Policy) { let _: stockade::adk::Client = stockade::adk::Client::new(a0, a1); }
    fn call_snapshots(a0: stockade::adk::Client, a1: stockade::Snapshots) { let _: stockade::adk::Client = stockade::adk::Client::snapshots(a0, a1); }
    fn traits() where stockade::adk::Client: adk_sandbox::workspace::SandboxClient, stockade::adk::Client: std::clone::Clone, stockade::adk::Client: std::fmt::Debug, stockade::adk::Client: std::marker::Send, stockade::adk::Client: std::marker::Sync, stockade::adk::Client: std::marker::Unpin {}
}
