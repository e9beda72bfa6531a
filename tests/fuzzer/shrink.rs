//! Makes a failing case as small as it can be while it still fails.

use crate::case::Case;

/// Bounds the time spent on a failure that is slow to show.
const MOST_TRIES: usize = 300;

pub async fn shrink(mut case: Case, mut still_fails: impl AsyncFnMut(&Case) -> bool) -> Case {
    let mut tried = Vec::new();
    while tried.len() < MOST_TRIES {
        let Some(candidate) = smaller(&case).into_iter().find(|new| !tried.contains(new)) else { break };
        if still_fails(&candidate).await {
            case = candidate;
        } else {
            tried.push(candidate);
        }
    }
    case
}

/// Every case that is one cut away, the large cuts first.
fn smaller(case: &Case) -> Vec<Case> {
    let mut cases = Vec::new();
    for programs in cuts(&case.programs).filter(|programs| !programs.is_empty()) {
        cases.push(Case { programs, ..case.clone() });
    }
    for (index, program) in case.programs.iter().enumerate() {
        let mut changed = case.clone();
        for actions in cuts(&program.actions) {
            changed.programs[index].actions = actions;
            cases.push(changed.clone());
        }
        if program.handling != "wait" {
            changed = case.clone();
            changed.programs[index].handling = "wait".into();
            cases.push(changed);
        }
    }
    cases.extend(cuts(&case.settings).map(|settings| Case { settings, ..case.clone() }));
    cases
}

/// The list without a half, then without a quarter, and so on down to single items.
fn cuts<T: Clone>(list: &[T]) -> impl Iterator<Item = Vec<T>> {
    let sizes =
        std::iter::successors(Some(list.len().div_ceil(2).max(1)), |size| (*size > 1).then(|| size / 2));
    sizes.flat_map(move |size| {
        (0..list.len())
            .step_by(size)
            .map(move |at| [&list[..at], &list[list.len().min(at + size)..]].concat())
    })
}
