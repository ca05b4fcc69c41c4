//! Reduces a JSON Schema to what every client takes. Gemini's API, for one, refuses a whole request over a list of
//! types, an unknown `format` or `additionalProperties` in any tool.

use rmcp::model::JsonObject;
use serde_json::Value;

const KEYWORDS: [&str; 5] = ["type", "description", "properties", "required", "minimum"];

/// An optional argument is one that `required` leaves out, so its type needs no `null`.
pub fn simplify(schema: &mut JsonObject) {
    schema.retain(|keyword, _| KEYWORDS.contains(&keyword.as_str()));
    if let Some(Value::Array(types)) = schema.get("type")
        && let Some(single) = types.iter().find(|name| *name != "null")
    {
        schema.insert("type".into(), single.clone());
    }
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        properties.values_mut().filter_map(Value::as_object_mut).for_each(simplify);
    }
}
