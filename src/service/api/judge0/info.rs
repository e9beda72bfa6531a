//! The routes that describe the service: languages, statuses, `about` and `config_info`.

use axum::Json;
use serde_json::{Value, json};
use stockade::{ErrorCode, Stage};

use super::submission::{Defaults, MAX_RUNS};
use super::tables::{self, Judge0Language};
use super::{MAX_BATCH, callback};
use crate::service::api::auth::{Caller, PathId};
use crate::service::failure::{ApiResult, Failure};

fn installed(caller: &Caller) -> ApiResult<impl Iterator<Item = Judge0Language<'_>>> {
    Ok(tables::languages(
        &caller.service,
        caller.tenant.effective().policy(None)?.policy.image_name().is_some(),
    ))
}

pub(super) async fn languages(caller: Caller) -> ApiResult<Json<Vec<Value>>> {
    Ok(Json(
        installed(&caller)?.map(|it| json!({"id": it.id, "name": it.name, "is_archived": false})).collect(),
    ))
}

pub(super) async fn language(caller: Caller, PathId(id): PathId) -> ApiResult<Json<Value>> {
    let found = installed(&caller)?.find(|language| language.id.to_string() == id);
    let Judge0Language { id, name, source_file, .. } =
        found.ok_or_else(|| Failure::new(ErrorCode::NotFound, "there is no such language"))?;
    Ok(Json(json!({
        "id": id, "name": name, "is_archived": false, "source_file": source_file, "compile_cmd": null, "run_cmd": null,
    })))
}

pub(super) async fn statuses() -> Json<Vec<Value>> {
    Json(tables::statuses())
}

pub(super) async fn about() -> Json<Value> {
    let maintainer = concat!("Stockade ", env!("CARGO_PKG_VERSION"));
    Json(json!({"version": tables::VERSION, "homepage": "", "source_code": "", "maintainer": maintainer}))
}

pub(super) async fn config_info(caller: Caller) -> ApiResult<Json<Value>> {
    let effective = caller.tenant.effective();
    let (policy, config) = (effective.policy(None)?.policy, &effective.config);
    let limits = policy.limits_of(Stage::Run);
    let usual = Defaults::of(&limits);
    let numbers = json!({
        "callbacks_max_tries": callback::MAX_TRIES,
        "callbacks_timeout": callback::TIMEOUT.as_secs_f64(),
        "cpu_extra_time": 0.0,
        "cpu_time_limit": usual.cpu_time,
        "max_cpu_extra_time": 0.0,
        "max_cpu_time_limit": usual.max_cpu_time,
        "max_extract_size": limits.disk.unwrap_or(0) >> 10,
        "max_file_size": usual.output,
        "max_max_file_size": usual.output,
        "max_max_processes_and_or_threads": usual.processes,
        "max_memory_limit": usual.memory,
        "max_number_of_runs": MAX_RUNS,
        "max_processes_and_or_threads": usual.processes,
        "max_queue_size": config.max_queued_jobs,
        "max_stack_limit": usual.stack,
        "max_submission_batch_size": MAX_BATCH,
        "max_wall_time_limit": usual.max_wall_time,
        "memory_limit": usual.memory,
        "number_of_runs": 1,
        "stack_limit": usual.stack,
        "submission_cache_duration": 0.0,
        "wall_time_limit": usual.wall_time,
        "allowed_languages_for_compile_options": [],
    });
    let switches = [
        ("allow_enable_network", policy.has_network()),
        ("allow_enable_per_process_and_thread_memory_limit", false),
        ("allow_enable_per_process_and_thread_time_limit", false),
        ("enable_additional_files", true),
        ("enable_batched_submissions", true),
        ("enable_callbacks", config.callback_policy().has_network()),
        ("enable_command_line_arguments", true),
        ("enable_compiler_options", !config.compile_args.is_empty()),
        ("enable_network", policy.has_network()),
        ("enable_per_process_and_thread_memory_limit", false),
        ("enable_per_process_and_thread_time_limit", false),
        ("enable_submission_delete", true),
        ("enable_wait_result", true),
        ("maintenance_mode", false),
        ("redirect_stderr_to_stdout", false),
        ("use_docs_as_homepage", false),
    ];
    Ok(Json(switches.into_iter().fold(numbers, |mut all, (name, is_on)| {
        all[name] = is_on.into();
        all
    })))
}
