//! The tools as the model sees them. The comments on their arguments are part of the schemas.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;

use airlock_common::error::{Context, Result};
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::json;

use crate::schema;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    RunCommand(Run),
    WaitForCommand(Wait),
    ReadFile(Read),
    WriteFile(Write),
    EditFile(Edit),
    WorkspaceDiff(Diff),
    Checkpoint(Checkpoint),
    Rollback(Rollback),
    Fork(Fork),
    Remove(Remove),
}

pub fn all(has_workspace: bool) -> Vec<Tool> {
    fn tool<T: JsonSchema + 'static>(name: &'static str, description: &'static str) -> Tool {
        let mut tool = Tool::new(name, description, JsonObject::new()).with_input_schema::<T>();
        schema::simplify(Arc::make_mut(&mut tool.input_schema));
        tool
    }
    let non_destructive = || ToolAnnotations::new().destructive(false);
    let diff = tool::<Diff>(
        "workspace_diff",
        "Show as a patch what has changed in the workspace since the user sent it. Only the user can apply it.",
    );
    let mut tools = vec![
        tool::<Run>(
            "run_command",
            "Run a shell command in the sandbox, with no stdin. Gives stdout and stderr together, then the \
             exit code. Of long output, only the start and the end are kept. Each call has a new shell.",
        ),
        tool::<Wait>(
            "wait_for_command",
            "Get a background command's new output, and its exit code if it ends in time. Can also kill it.",
        ),
        tool::<Read>("read_file", "Read a text file, or a range of its lines.")
            .annotate(ToolAnnotations::new().read_only(true)),
        tool::<Write>("write_file", "Create or replace a file. Missing folders are made."),
        tool::<Edit>("edit_file", "Replace a piece of text that occurs exactly once in a file."),
        tool::<Checkpoint>(
            "checkpoint",
            "Save a sandbox's files, memory and running processes. Gives an id for rollback.",
        )
        .annotate(non_destructive()),
        tool::<Rollback>(
            "rollback",
            "Put a sandbox back as it was at a checkpoint. The checkpoint may be another sandbox's: that is \
             how to keep a fork's work in the main sandbox.",
        ),
        tool::<Fork>(
            "fork",
            "Copy a sandbox, with its files, memory and running processes. Gives one id a line, which other \
             tools take as `sandbox`.",
        )
        .annotate(non_destructive()),
        tool::<Remove>("remove", "Remove a fork or a checkpoint."),
    ];
    tools.extend(has_workspace.then(|| diff.annotate(ToolAnnotations::new().read_only(true))));
    tools
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// A script for bash, or for sh where there is no bash.
    pub command: String,
    /// The working folder.
    pub cwd: Option<String>,
    /// Kill it and all that it started after this long. Default: 120, or never in the background.
    pub timeout_seconds: Option<NonZeroU32>,
    /// Return at once, with a process id for wait_for_command.
    #[serde(default)]
    pub background: bool,
    /// A fork's id. Default: the main sandbox.
    pub sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    /// The id that run_command gave.
    pub process: String,
    /// How long to wait for its end. It goes on running after that. Default: 10.
    pub timeout_seconds: Option<NonZeroU32>,
    /// First kill it and all that it started.
    #[serde(default)]
    pub kill: bool,
    /// A fork's id. Default: the main sandbox.
    pub sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    /// A relative path starts where commands do.
    pub path: String,
    /// Counted from 1.
    pub first_line: Option<NonZeroU64>,
    /// Default: as many as fit in a result.
    pub line_count: Option<NonZeroU64>,
    /// A fork's id. Default: the main sandbox.
    pub sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    /// A relative path starts where commands do.
    pub path: String,
    /// All that the file is to hold.
    pub content: String,
    /// A fork's id. Default: the main sandbox.
    pub sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    /// A relative path starts where commands do.
    pub path: String,
    /// The exact text, with its white space, and enough around it to be unique.
    pub old_text: String,
    /// What takes its place.
    pub new_text: String,
    /// A fork's id. Default: the main sandbox.
    pub sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    /// A fork's id. Default: the main sandbox.
    pub sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Checkpoint {
    /// A fork's id. Default: the main sandbox.
    pub sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// The id that checkpoint gave.
    pub checkpoint: String,
    /// A fork's id. Default: the main sandbox.
    pub sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    /// How many copies. Default: 1.
    pub count: Option<NonZeroU32>,
    /// A fork's id. Default: the main sandbox.
    pub sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Remove {
    /// The id that fork or checkpoint gave.
    pub id: String,
}

impl Call {
    pub fn parse(name: &str, arguments: JsonObject) -> Result<Self> {
        serde_json::from_value(json!({ name: arguments })).context(format_args!("the arguments of {name}"))
    }
}
