//! What is harmless on the sandbox's own files works there, beside a writable host folder too.

use std::os::unix::fs::PermissionsExt;

use stockade::{Limits, Policy};

use crate::{assert_prints, policy, python, run_under, sh, support};

fn with_host_folder() -> (tempfile::TempDir, Policy) {
    let folder = tempfile::tempdir().unwrap();
    let policy = policy().write_at(folder.path(), "/out");
    (folder, policy)
}

#[tokio::test]
async fn set_id_bits_can_be_set_on_its_own_files() {
    let code = "import os
open('f', 'w').close(), os.mkdir('d'), os.symlink('f', 'link')
file, here = os.open('f', os.O_RDONLY), os.open('.', os.O_PATH)
for target, more in [('f', {}), (file, {}), ('link', {}), ('/workspace/d', {}), (f'/proc/self/fd/{file}', {}),
                     ('f', {'dir_fd': here, 'follow_symlinks': False})]:
    os.chmod(target, 0o700), os.chmod(target, 0o6750, **more)
    print(oct(os.stat(target).st_mode & 0o7777))
try: os.chmod('missing', 0o2755)
except FileNotFoundError: print('missing')";
    let (_folder, beside_host) = with_host_folder();
    for policy in [policy(), beside_host] {
        let out = run_under(&policy, python(code)).await;
        assert_prints(&out, &format!("{}missing\n", "0o6750\n".repeat(6)));
        assert_eq!(out.denials, []);
    }
}

#[tokio::test]
async fn tools_work_beneath_a_setgid_host_folder_and_no_file_there_gets_the_bit() {
    let (folder, policy) = with_host_folder();
    std::fs::set_permissions(folder.path(), std::fs::Permissions::from_mode(0o2775)).unwrap();
    let line = "set -e; cd /out; mkdir d; chmod 750 d; touch d/f; cp -a d e; git init -q --shared=group r
echo 1 >r/f; git -C r add f; stat -c %a d e; chmod g+s d/f || stat -c %a d/f";
    assert_prints(&run_under(&policy, sh(line)).await, "2750\n2750\n644\n");
}

#[tokio::test]
async fn user_attributes_work_on_its_own_files_up_to_a_limit() {
    let code = "import errno, os
def attempt(action, *args):
    try: action(*args)
    except OSError as error: print(errno.errorcode[error.errno])
open('f', 'w').close(), open('/out/f', 'w').close()
os.setxattr('f', 'user.a', b'1'), os.setxattr(os.open('f', os.O_RDONLY), 'user.b', b'2'), os.removexattr('f', 'user.a')
print(os.listxattr('f'), os.getxattr('f', 'user.b'))
attempt(os.setxattr, 'f', 'user.b', b'3', os.XATTR_CREATE)
attempt(os.setxattr, '/out/f', 'user.a', b'1')
attempt(os.setxattr, 'f', 'system.posix_acl_access', bytes(28))
attempt(lambda: [os.setxattr('f', f'user.{index}', bytes(60000)) for index in range(100)])
os.remove('f'), open('g', 'w').close()";
    let (_folder, policy) = with_host_folder();
    let out = run_under(&policy, python(code)).await;
    // Landlock ABI 4 came just after tmpfs got user attributes.
    if out.enforced.landlock_abi < Some(4) && !out.success() {
        return assert!(out.stderr.text().contains("not supported"), "{out:#?}");
    }
    assert_prints(&out, "['user.b'] b'2'\nEEXIST\nENOTSUP\nENOTSUP\nENOSPC\n");
}

#[tokio::test]
async fn strict_grants_one_lock_on_each_of_its_own_files() {
    let strict = Policy::named("strict").unwrap().limits(Limits::new().timeout(support::WAIT_TIMEOUT));
    let line = "touch a; flock a echo first; flock a echo second; flock /usr/bin/env echo shared; true";
    let out = run_under(&strict, sh(line)).await;
    assert_prints(&out, "first\n");
    assert_eq!((&*out.denials[0].name, out.denials[0].count), ("flock", 2));
}
