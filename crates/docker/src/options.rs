//! The options of a request. Docker's clients send all that they know, most of them empty, so an
//! option that nothing has taken is refused only if it has a value.

use std::collections::BTreeMap;
use std::str::FromStr;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// A request's query. A handler takes what it honours, and then calls [`Query::refuse_rest`].
#[derive(Debug)]
pub struct Query(Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = Error;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self> {
        let pairs = serde_urlencoded::from_str(head.uri.query().unwrap_or_default());
        pairs.map(Self).map_err(Error::invalid)
    }
}

fn is_off(text: &str) -> bool {
    ["", "0", "no", "false", "none", "null", "{}", "[]"]
        .contains(&text.trim().to_lowercase().as_str())
}

impl Query {
    pub fn all(&mut self, name: &str) -> Vec<String> {
        let taken = self.0.extract_if(.., |(key, _)| key == name);
        taken.map(|(_, value)| value).filter(|value| !value.is_empty()).collect()
    }

    pub fn text(&mut self, name: &str) -> Option<String> {
        self.all(name).pop()
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.text(name).is_some_and(|value| !is_off(&value))
    }

    pub fn number<T: FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        let wrong = |_| Error::invalid(format!("`{name}` is not a number that it may be"));
        self.text(name).map(|value| value.parse().map_err(wrong)).transpose()
    }

    pub fn json<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        self.text(name).map_or(Ok(T::default()), |text| read_json(text.as_bytes()))
    }

    /// The values of each filter. Any filter but those in `known` is refused.
    pub fn filters(&mut self, known: &[&str]) -> Result<BTreeMap<String, Vec<String>>> {
        let filter = |(name, values): (String, Value)| match values {
            _ if !known.contains(&name.as_str()) => {
                Err(Error::unsupported(format!("the filter `{name}`")))
            }
            Value::Object(set) => Ok((name, set.into_iter().map(|(value, _)| value).collect())),
            list => Ok((name, serde_json::from_value(list).map_err(Error::invalid)?)),
        };
        self.json::<Map<_, _>>("filters")?.into_iter().map(filter).collect()
    }

    pub fn check_platform(&mut self) -> Result<()> {
        let platform = self.text("platform").unwrap_or_default().to_lowercase();
        match platform.trim_start_matches("linux").trim_start_matches('/') {
            "" | "amd64" | "x86_64" => Ok(()),
            _ => Err(Error::unsupported(format!("the platform {platform}"))),
        }
    }

    /// `moot` names the options that ask for nothing which aenv does not do anyway.
    pub fn refuse_rest(self, moot: &[&str]) -> Result<()> {
        let left =
            self.0.iter().find(|(name, value)| !is_off(value) && !moot.contains(&name.as_str()));
        left.map_or(Ok(()), |(name, _)| Err(Error::unsupported(format!("the option `{name}`"))))
    }
}

/// Reads JSON as Go does, for which `null` is the same as nothing.
pub fn read_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    fn without_nulls(value: Value) -> Value {
        match value {
            Value::Object(fields) => {
                let present = fields.into_iter().filter(|(_, value)| !value.is_null());
                present.map(|(name, value)| (name, without_nulls(value))).collect()
            }
            other => other,
        }
    }
    let value = match serde_json::from_slice(if bytes.is_empty() { b"null" } else { bytes }) {
        Ok(Value::Null) => Ok(Map::new().into()),
        read => read.map(without_nulls),
    };
    value
        .and_then(serde_json::from_value)
        .map_err(|error| Error::invalid(format!("invalid JSON: {error}")))
}

/// Whether a field has the value that Go gives to one which was not set.
pub fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(it) => !it,
        Value::Number(it) => it.as_f64() == Some(0.0),
        Value::String(it) => it.is_empty(),
        Value::Array(it) => it.is_empty(),
        Value::Object(it) => it.is_empty(),
    }
}

/// Refuses the first field that is set, unless aenv does what it asks for anyway.
pub fn refuse_fields(
    fields: &Map<String, Value>,
    is_moot: impl Fn(&str, &Value) -> bool,
) -> Result<()> {
    let Some((name, value)) =
        fields.iter().find(|(name, value)| !is_unset(value) && !is_moot(name, value))
    else {
        return Ok(());
    };
    let mut error = Error::unsupported(format!("`{name}` ({:.200})", value.to_string()));
    error.message += match name.as_str() {
        "Binds" | "Mounts" => {
            ": a sandbox cannot mount the client's files, so copy them with `docker cp`"
        }
        "Privileged" => ": root in a sandbox has every capability, but none of the host's devices",
        "Links" | "NetworkingConfig" => ": sandboxes cannot reach each other",
        "ExtraHosts" => ": `aenv reverse-forward` lets a container reach a port of the client's",
        _ => "",
    };
    Err(error)
}
