//! Queries, and lists that come a page at a time.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use crate::failure::{Failure, Outcome};

const MAX_ON_A_PAGE: usize = 100;

pub type Query = axum::extract::Query<Vec<(String, String)>>;

pub fn parameter<'a>(query: &'a Query, name: &str) -> Option<&'a str> {
    query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
}

/// A list may come with commas, or by repeating its name.
pub fn list<'a>(query: &'a Query, name: &str) -> Vec<&'a str> {
    query.iter().filter(|(key, _)| key == name).flat_map(|(_, values)| values.split(',')).collect()
}

/// Returns the meaning of a parameter that must be one of some words.
pub fn choice<T: Copy>(query: &Query, name: &str, choices: &[(&str, T)]) -> Outcome<Option<T>> {
    let Some(given) = parameter(query, name) else { return Ok(None) };
    let chosen = choices.iter().find(|(word, _)| *word == given).map(|(_, meaning)| Some(*meaning));
    chosen.ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        Failure::invalid(format_args!("{name} must be one of {}", words.join(", ")))
    })
}

pub fn number<T: std::str::FromStr>(query: &Query, name: &str) -> Outcome<Option<T>> {
    let parsed = parameter(query, name).map(str::parse).transpose();
    parsed.map_err(|_| Failure::invalid(format_args!("{name} is not a whole number")))
}

pub fn page(query: &Query, items: impl Iterator<Item = (u64, String, Value)>) -> Outcome<Response> {
    page_within(query, items, Value::Array)
}

/// Each item comes with when it was made and its id. The token names the last item given, so nothing is
/// missed or repeated when others come and go. `body` makes the reply of the page's items.
pub fn page_within(
    query: &Query,
    items: impl Iterator<Item = (u64, String, Value)>,
    body: impl FnOnce(Vec<Value>) -> Value,
) -> Outcome<Response> {
    let is_ascending = parameter(query, "order") == Some("asc");
    let mut items: Vec<_> =
        items.map(|(created_ms, id, item)| (format!("{created_ms:016}-{id}"), item)).collect();
    items.sort_by(|(a, _), (b, _)| if is_ascending { a.cmp(b) } else { b.cmp(a) });
    if let Some(last) = parameter(query, "nextToken") {
        items.retain(|(place, _)| if is_ascending { place.as_str() > last } else { place.as_str() < last });
    }
    let limit = number(query, "limit")?.unwrap_or(MAX_ON_A_PAGE).clamp(1, MAX_ON_A_PAGE);
    let next = (items.len() > limit).then(|| [("x-next-token", items[limit - 1].0.clone())]);
    Ok((next, Json(body(items.into_iter().take(limit).map(|(_, item)| item).collect()))).into_response())
}
