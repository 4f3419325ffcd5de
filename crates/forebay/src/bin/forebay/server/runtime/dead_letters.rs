//! Dead letters. An id belongs to one target, and a page starts at an id, so it costs the same
//! wherever it is.

use axum::extract::State;
use axum::http::{HeaderName, header};
use bytes::Bytes;
use forebay_core::blocking;
use forebay_core::engine::DeadLetter;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{change, page_size, require_known};
use crate::node::{Letters, Operation, Request};
use crate::report::dead_letter::{self, Stored, Summary, Whole};
use crate::server::{Api, ApiError, App, Done, Json, Path, Query};

const SHOWN_BODY_BYTES: usize = 256 << 10;

pub fn routes(api: &mut Api) {
    let path = |rest| format!("/consumers/{{name}}/dead-letters{rest}");
    api.tag("Dead letters");
    api.get(&path(""), "List one target's, oldest first", list);
    api.get(&path("/{id}"), "Show one, with the first 256 KiB of its body", show);
    api.get(&path("/{id}/body"), "Download its body, byte for byte", body);
    api.post(&path("/replay"), "Deliver them again under the config as it is now", replay);
    api.post(&path("/drop"), "Discard them for good", discard);
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct PageQuery {
    /// Default: the first that has any.
    target: Option<String>,
    /// The `next` of the page before.
    from: Option<u64>,
    limit: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TargetQuery {
    /// Needed when several targets have dead letters.
    target: Option<String>,
}

#[derive(Default, Serialize, JsonSchema)]
struct DeadLetterPage {
    targets: Vec<TargetCount>,
    /// The one that is listed.
    target: Option<String>,
    total: u64,
    next: Option<u64>,
    dead_letters: Vec<Summary>,
}

#[derive(Serialize, JsonSchema)]
struct TargetCount {
    name: String,
    count: u64,
}

#[derive(Serialize, JsonSchema)]
struct ShownDeadLetter {
    #[serde(flatten)]
    letter: Whole,
    is_cut: bool,
}

/// Either `target` with `ids`, or `all`, which `target` may narrow.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct DeadLetterChoice {
    target: Option<String>,
    ids: Option<Vec<u64>>,
    #[serde(default)]
    all: bool,
}

async fn read(app: &App, name: &str) -> Result<Option<Stored>, ApiError> {
    let status = require_known(app, name)?;
    Ok(dead_letter::read(app.node.folder(), name, &status, |lane| lane.dead_letters).await?)
}

async fn list(
    State(app): State<App>,
    Path(name): Path<String>,
    Query(query): Query<PageQuery>,
) -> Result<Json<DeadLetterPage>, ApiError> {
    let (limit, mut page) = (page_size(query.limit)?, DeadLetterPage::default());
    let Some((snapshot, counts)) = read(&app, &name).await? else { return Ok(Json(page)) };
    page.targets = counts.into_iter().map(|(name, count)| TargetCount { name, count }).collect();
    let first = page.targets.iter().find(|it| it.count > 0).or(page.targets.first());
    let Some(target) = query.target.or(first.map(|it| it.name.clone())) else {
        return Ok(Json(page));
    };
    let letters = snapshot.dead_letters(&target, query.from.unwrap_or(0)..u64::MAX)?;
    let summaries = letters.take(limit + 1).map(|it| it.map(|it| Summary::of(&target, &it)));
    page.dead_letters = blocking(|| summaries.collect::<Result<_, _>>())?;
    page.next = page.dead_letters.get(limit).map(|letter| letter.id);
    page.dead_letters.truncate(limit);
    page.total = page.targets.iter().find(|it| it.name == target).map_or(0, |it| it.count);
    Ok(Json(DeadLetterPage { target: Some(target), ..page }))
}

async fn find(
    app: &App,
    (name, id): (String, u64),
    target: Option<String>,
) -> Result<(String, DeadLetter), ApiError> {
    let missing = || ApiError::not_found(format!("`{name}` has no dead letter {id}"));
    let (snapshot, mut counts) = read(app, &name).await?.ok_or_else(missing)?;
    counts.retain(|(_, count)| *count > 0);
    if target.is_none() && counts.len() > 1 {
        return Err(ApiError::invalid("each target has its own ids; name one").field("target"));
    }
    let target = target.or(counts.pop().map(|(lane, _)| lane)).ok_or_else(missing)?;
    let letter = snapshot.dead_letters(&target, id..id.saturating_add(1))?.next();
    Ok((target, letter.ok_or_else(missing)??))
}

async fn show(
    State(app): State<App>,
    Path(place): Path<(String, u64)>,
    Query(query): Query<TargetQuery>,
) -> Result<Json<ShownDeadLetter>, ApiError> {
    let (target, letter) = find(&app, place, query.target).await?;
    let is_cut = letter.record.message.body.as_ref().is_some_and(|it| it.len() > SHOWN_BODY_BYTES);
    Ok(Json(ShownDeadLetter { letter: Whole::of(&target, &letter, SHOWN_BODY_BYTES), is_cut }))
}

async fn body(
    State(app): State<App>,
    Path(place): Path<(String, u64)>,
    Query(query): Query<TargetQuery>,
) -> Result<([(HeaderName, String); 1], Bytes), ApiError> {
    let (_, letter) = find(&app, place, query.target).await?;
    let disposition = format!("attachment; filename=\"dead-letter-{}.bin\"", letter.id);
    Ok((
        [(header::CONTENT_DISPOSITION, disposition)],
        letter.record.message.body.unwrap_or_default(),
    ))
}

async fn replay(
    State(app): State<App>,
    Path(name): Path<String>,
    Json(choice): Json<DeadLetterChoice>,
) -> Result<Json<Done>, ApiError> {
    operate(&app, name, Operation::Replay(choice.letters()?)).await
}

async fn discard(
    State(app): State<App>,
    Path(name): Path<String>,
    Json(choice): Json<DeadLetterChoice>,
) -> Result<Json<Done>, ApiError> {
    operate(&app, name, Operation::Drop(choice.letters()?)).await
}

async fn operate(app: &App, name: String, operation: Operation) -> Result<Json<Done>, ApiError> {
    require_known(app, &name)?;
    if !blocking(|| app.node.folder().spooled_consumers())?.contains(&name) {
        return Err(ApiError::conflict(format!(
            "`{name}` has not run yet, and has no dead letters"
        )));
    }
    change(app, Request::Operate(name, operation)).await
}

impl DeadLetterChoice {
    fn letters(self) -> Result<Letters, ApiError> {
        match (self.target, self.ids, self.all) {
            (target, None, true) => Ok(target.map_or(Letters::All, Letters::OfLane)),
            (Some(lane), Some(ids), false) => Ok(Letters::WithIds { lane, ids }),
            (None, Some(_), false) => {
                Err(ApiError::invalid("each target has its own ids; name one").field("target"))
            }
            _ => Err(ApiError::invalid("give either `ids` or `all`: true").field("ids")),
        }
    }
}
