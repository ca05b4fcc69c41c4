//! The templates that are built from Debian on their first use. They are the operator's, and anyone may
//! use them.

use airlock_common::error::{Context, Result};
use airlock_common::units::{self, GIB};
use airlock_common::{OPERATOR, ids};
use airlock_egress::Rules;
use airlock_image::{self as builder, BASE_RECIPE};
use airlock_vmm::Size;

use super::debian::DebianBuilder;
use crate::image;
use crate::records::{TemplateRecord, WarmStart};

pub const BASE: &str = "base";
/// The server starts in the background, so that it is not among the sandbox's commands.
const START_INTERPRETER: &str = "setsid -f airlock-interpreter >/var/log/airlock-interpreter.log 2>&1";
const INTERPRETER_IS_READY: &str =
    "curl -fsS http://127.0.0.1:49999/health || ! tail /var/log/airlock-interpreter.log";

#[derive(Clone, Copy)]
pub enum BuiltIn {
    Base,
    Interpreter,
}

impl BuiltIn {
    pub const ALL: [Self; 2] = [Self::Base, Self::Interpreter];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|template| template.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Base => BASE,
            Self::Interpreter => "code-interpreter-v1",
        }
    }

    pub fn recipe(self) -> String {
        match self {
            Self::Base => BASE_RECIPE.into(),
            Self::Interpreter => builder::interpreter_recipe(),
        }
    }

    /// Finds a finished image, or builds one. Returns its id.
    pub fn image(self, debian: &DebianBuilder) -> Result<String> {
        let home = &debian.vms.home;
        let name = self.name();
        let recipe = self.recipe();
        if let Some(id) = image::find_by_recipe(home, &recipe) {
            return Ok(id);
        }
        let time = if matches!(self, Self::Base) { "about a minute" } else { "a few minutes" };
        debian.progress.report(format!(
            "building the {name} template from Debian 13; this happens once, and takes {time}"
        ));
        let out = home.scratch()?;
        let scratch = home.scratch()?;
        let building = format!("building the {name} template");
        let built = debian.with_build(|build| match self {
            Self::Base => build.base(out.path(), scratch.path()),
            Self::Interpreter => build.interpreter(out.path(), scratch.path()),
        });
        built.context(&building)?;
        image::add_built(home, out.path(), &recipe).context(&building)
    }

    pub fn record(self, image: String) -> TemplateRecord {
        let plain = TemplateRecord {
            id: ids::new(),
            owner: OPERATOR.into(),
            name: self.name().into(),
            image,
            created_ms: units::now_ms(),
            ..TemplateRecord::default()
        };
        match self {
            Self::Base => plain,
            Self::Interpreter => TemplateRecord {
                size: Size { memory_bytes: GIB, ..Size::default() },
                warm: Some(WarmStart {
                    start: START_INTERPRETER.into(),
                    ready: INTERPRETER_IS_READY.into(),
                    timeout_ms: 600_000,
                    egress: Rules::default(),
                }),
                ..plain
            },
        }
    }
}

/// Such a template is every owner's, and is built on its first use.
pub fn is_built_in(name: &str) -> bool {
    BuiltIn::named(name).is_some()
}

/// No user's template may have such a name.
pub fn is_reserved(name: &str) -> bool {
    is_built_in(name) || name == "scratch"
}
