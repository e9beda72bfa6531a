//! What a client asks to judge: a job, with cases.

use serde::Deserialize;
use serde_json::{Map, Value};
use stockade::{Compare, ErrorCode, Limits, Policy, TestData};
use utoipa::ToSchema;

use crate::service::api::auth::Caller;
use crate::service::api::body::{self, Object};
use crate::service::api::job::{Encoding, Job};
use crate::service::api::limits::RequestedLimits;
use crate::service::blobs::BlobFiles;
use crate::service::failure::{ApiResult, Failure};

const OWN_FIELDS: [&str; 5] = ["cases", "compare", "checker", "interactor", "stop_on_failure"];

pub(in crate::service::api) struct JudgeRequest {
    pub solution: Job,
    pub own: JudgeFields,
}

/// What a judge has beside the fields of a job.
#[derive(Default, Deserialize, ToSchema)]
pub(in crate::service::api) struct JudgeFields {
    #[schema(value_type = Vec<Case>, min_items = 1, max_items = 10_000)]
    pub cases: Vec<Object<Case>>,
    /// How the output is compared where there is no checker: `trim`, which is the default, `exact` or `tokens`.
    #[schema(value_type = Option<String>, pattern = "^(trim|exact|tokens)$")]
    pub compare: Option<Compare>,
    /// A job that judges each output, in testlib's convention.
    #[schema(value_type = Option<Job>)]
    pub checker: Option<Object<Job>>,
    /// A job that talks to the solution.
    #[schema(value_type = Option<Job>)]
    pub interactor: Option<Object<Job>>,
    /// Whether the cases after the first that is not accepted are skipped.
    pub stop_on_failure: Option<bool>,
    /// How often each case runs, for Judge0's routes.
    #[serde(skip)]
    pub runs: Option<usize>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::service::api) struct Case {
    pub stdin: Option<String>,
    /// The id of a blob, in place of `stdin`.
    pub stdin_blob: Option<String>,
    /// Without it or a checker, any output is accepted.
    pub expected_output: Option<String>,
    /// The id of a blob, in place of `expected_output`.
    pub expected_blob: Option<String>,
    /// The encoding of `stdin` and `expected_output`.
    pub encoding: Option<Encoding>,
    /// More arguments.
    pub args: Option<Vec<String>>,
    pub limits: Option<RequestedLimits>,
}

/// A case for the library, with what admission needs to know of it.
pub(super) struct CheckedCase {
    pub case: stockade::Case,
    pub limits: Limits,
    pub data_bytes: u64,
}

impl JudgeRequest {
    pub fn read(mut fields: Map<String, Value>) -> ApiResult<Self> {
        let own = Value::from_iter(OWN_FIELDS.into_iter().filter_map(|name| fields.remove_entry(name)));
        Ok(Self { solution: body::read(Value::Object(fields), "body")?, own: body::read(own, "body")? })
    }

    /// Brings the blobs that its cases name to this host. A stored job waits for a store that is down.
    pub(super) async fn blobs(&self, caller: &Caller) -> ApiResult<BlobFiles> {
        let named = self.own.cases.iter().flat_map(|Object(case)| [&case.stdin_blob, &case.expected_blob]);
        let ids = Vec::from_iter(named.flatten().map(String::as_str));
        if ids.is_empty() {
            return Ok(BlobFiles::new());
        }
        caller.service.state.blobs.files(&caller.tenant.name, ids).await.map_err(|error| match Failure::from(
            error,
        ) {
            failure if failure.code == ErrorCode::Unavailable => failure.for_lack_of_room(),
            failure => failure,
        })
    }
}

impl Case {
    pub(super) fn check(self, blobs: &BlobFiles, policy: &Policy) -> ApiResult<CheckedCase> {
        let mut data_bytes = 0;
        let mut data = |text: Option<String>, blob: Option<String>, [field, blob_field]: [&str; 2]| {
            let (data, size) = match (text, blob) {
                (None, None) => return Ok(None),
                (Some(_), Some(_)) => {
                    return Err(Failure::invalid(blob_field, format!("it cannot go with {field}"))
                        .with_hint("Leave one out"));
                }
                (Some(text), None) => {
                    let bytes = self.encoding.unwrap_or_default().decode(text, field)?;
                    let size = bytes.len() as u64;
                    (bytes.into(), size)
                }
                (None, Some(id)) => {
                    let file = blobs.get(&id).ok_or_else(|| {
                        Failure::invalid(blob_field, "you have no such blob")
                            .with_hint("Send it to /v1/blobs")
                    })?;
                    (TestData::file(&file.path), file.size)
                }
            };
            data_bytes += size;
            Ok(Some(data))
        };
        let stdin = data(self.stdin, self.stdin_blob, ["stdin", "stdin_blob"])?;
        let expected = data(self.expected_output, self.expected_blob, ["expected_output", "expected_blob"])?;
        let limits = self.limits.unwrap_or_default().of_run(policy)?;
        let case = stockade::Case::new(stdin.unwrap_or_else(|| "".into()))
            .args(self.args.iter().flatten())
            .limits(limits);
        Ok(CheckedCase { case: expected.into_iter().fold(case, stockade::Case::expect), limits, data_bytes })
    }
}
