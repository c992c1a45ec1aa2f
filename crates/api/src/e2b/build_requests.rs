//! The steps of a build, as the SDKs write them.

use aenv_control::builds::{Base, Step, StepList};
use aenv_types::Refusal;
use aenv_types::pull::Credentials;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::error::{ApiError, Result};

const DEFAULT_IMAGE: &str = "e2bdev/base";
const MOST_STEPS: usize = 1000;

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct BuildSteps {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<RegistryLogin>,
    /// Runs every step, even those that are cached.
    force: Option<bool>,
    steps: Option<Vec<BuildStep>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum RegistryLogin {
    Registry {
        username: String,
        password: String,
    },
    Gcp {
        #[serde(rename = "serviceAccountJson")]
        service_account_json: String,
    },
    /// aenv does not support this, and refuses it.
    Aws {},
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct BuildStep {
    /// `RUN`, `COPY`, `ENV`, `WORKDIR` or `USER`.
    #[serde(rename = "type")]
    kind: String,
    args: Option<Vec<String>>,
    files_hash: Option<String>,
    force: Option<bool>,
    force_upload: Option<bool>,
}

fn given(text: Option<&String>) -> Option<String> {
    text.filter(|text| !text.is_empty()).cloned()
}

impl BuildSteps {
    pub fn checked(self) -> Result<StepList> {
        let login = self.from_image_registry.map(RegistryLogin::credentials).transpose()?;
        let base = match (given(self.from_image.as_ref()), given(self.from_template.as_ref())) {
            (image, None) => Base::Image(image.unwrap_or_else(|| DEFAULT_IMAGE.into()), login),
            (None, Some(template)) if login.is_none() => Base::Template(template),
            _ => return Err(ApiError::invalid("`fromTemplate` takes no image and no registry")),
        };
        let steps = self.steps.unwrap_or_default();
        if steps.len() > MOST_STEPS {
            return Err(ApiError::invalid(format!("a build may have {MOST_STEPS} steps at most")));
        }
        let step = |(number, step): (usize, &BuildStep)| {
            let wrong =
                |problem| ApiError::invalid(format!("cannot read step {number}: {problem}"));
            Ok((
                step.checked().map_err(wrong)?,
                [step.force, step.force_upload].contains(&Some(true)),
            ))
        };
        Ok(StepList {
            base,
            steps: (1..).zip(&steps).map(step).collect::<Result<_>>()?,
            force: self.force == Some(true),
            start_command: given(self.start_cmd.as_ref()),
            ready_command: given(self.ready_cmd.as_ref()),
        })
    }
}

impl RegistryLogin {
    fn credentials(self) -> Result<Credentials> {
        match self {
            Self::Registry { username, password } => Ok(Credentials { username, password }),
            // Google's registries take the key itself as a password.
            Self::Gcp { service_account_json: password } => {
                Ok(Credentials { username: "_json_key".into(), password })
            }
            Self::Aws {} => Err(Refusal::unsupported(
                "fromImageRegistry.type: aws",
                "give the username AWS and the password that `aws ecr get-login-password` prints, or have the server log in with `--registry-logins`",
            )
            .into()),
        }
    }
}

impl BuildStep {
    fn checked(&self) -> std::result::Result<Step, String> {
        let (kind, args) = (self.kind.to_uppercase(), self.args.as_deref().unwrap_or_default());
        Ok(match (kind.as_str(), args) {
            ("RUN", [command] | [command, _]) => {
                Step::Run { command: command.clone(), user: given(args.get(1)) }
            }
            ("COPY", [source, destination, rest @ ..]) if rest.len() <= 2 => Step::Copy {
                upload: self.files_hash.clone().ok_or("COPY needs `filesHash`")?,
                source: source.clone(),
                destination: destination.clone(),
                owner: given(rest.first()),
                mode: match given(rest.get(1)) {
                    Some(mode) => mode.parse().map_err(|error| format!("{error}"))?,
                    None => Default::default(),
                },
            },
            ("ENV", _) if args.len().is_multiple_of(2) => {
                Step::Env(args.as_chunks().0.iter().map(|[k, v]| (k.clone(), v.clone())).collect())
            }
            ("WORKDIR", [path]) => Step::Workdir(path.clone()),
            ("USER", [name]) => Step::User(name.clone()),
            ("RUN" | "COPY" | "ENV" | "WORKDIR" | "USER", _) => {
                return Err(format!("{kind} does not take {} arguments", args.len()));
            }
            _ => return Err(format!("`{kind:.40}` is not RUN, COPY, ENV, WORKDIR or USER")),
        })
    }
}
