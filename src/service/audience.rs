//! Who reads the service's errors, and their names for the settings that hints suggest.

use stockade::Setting;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Audience {
    /// A tenant changes nothing but its request, and must learn nothing about the host.
    #[default]
    Tenant,
    /// The Python program that started the local engine. It is its own operator.
    Parent,
}

impl Audience {
    /// For [`stockade::Error::reword`].
    pub fn name_of(self, setting: &Setting) -> Option<String> {
        match (self, setting) {
            (_, Setting::Language) => Some("language".into()),
            (Self::Tenant, Setting::Command) => Some("the field command".into()),
            (Self::Parent, Setting::Command) => Some("exec()".into()),
            (Self::Tenant, _) => None,
            (Self::Parent, Setting::Limit(key)) => Some(format!("limits.{key}")),
            (Self::Parent, Setting::AllowHost(host)) => Some(format!("allow_hosts=[{host:?}]")),
            (Self::Parent, Setting::AllowPrivateHost(host)) => {
                Some(format!("allow_private_hosts=[{host:?}]"))
            }
            (Self::Parent, Setting::Without(layer)) => Some(format!("without=[\"{layer}\"]")),
            (Self::Parent, Setting::CgroupParent) => Some("cgroup_parent=".into()),
            (Self::Parent, _) => setting.in_policy(),
        }
    }

    /// The hint for a request that asks for more than its policy allows.
    pub fn how_to_raise_a_limit(self) -> &'static str {
        match self {
            Self::Tenant => "Ask the operator for more",
            Self::Parent => "Raise it in the client's limits or its policy",
        }
    }
}
