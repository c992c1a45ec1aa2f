//! Objects in S3, or in a service like it.

use aenv_types::causes;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    ClientConfigKey, Error, GetOptions, GetRange, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
};

use super::objects::{Draft, Got, Object, ObjectError, Objects, Part, Try};
use crate::{SharedStore, Variables};

#[derive(Debug)]
pub(super) struct S3 {
    client: AmazonS3,
    prefix: Path,
}

impl S3 {
    pub(super) fn new(bucket: &str, prefix: &str, config: &SharedStore) -> Result<Self, String> {
        let variables = config.variables.clone().unwrap_or_else(Variables::of_this_process).0;
        let known = variables.into_iter().filter_map(|(name, value)| {
            Some((name.to_ascii_lowercase().parse::<Key>().ok()?, value))
        });
        let mut builder =
            known.fold(AmazonS3Builder::new(), |all, (key, value)| all.with_config(key, value));
        let setting = |key| builder.get_config_value(&key);
        if let Some(endpoint) = setting(Key::S3Endpoint).or(setting(Key::Endpoint)) {
            check_endpoint(&endpoint)?;
            check_credentials(&builder, &endpoint)?;
            builder = builder.with_allow_http(endpoint.starts_with("http://"));
        }
        let timeout = format!("{}ms", config.patience.as_millis());
        let client = builder
            .with_bucket_name(bucket)
            .with_config(Key::Client(ClientConfigKey::Timeout), timeout)
            // The caller tries again, under one deadline.
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .build()
            .map_err(|error| causes(&error))?;
        Ok(Self { client, prefix: Path::parse(prefix).map_err(|error| causes(&error))? })
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(Path::from(name).parts()).collect()
    }

    fn run<T, F>(&self, name: &str, call: impl FnOnce(AmazonS3, Path) -> F) -> Try<T>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let call = call(self.client.clone(), self.path(name));
        Box::pin(async move { call.await.map_err(classify) })
    }
}

/// The library panics on an address that it cannot parse, and only once it sends a request.
fn check_endpoint(endpoint: &str) -> Result<(), String> {
    let rest = endpoint.strip_prefix("http://").or(endpoint.strip_prefix("https://"));
    if rest.is_some() && endpoint.parse::<http::Uri>().is_ok_and(|uri| uri.host().is_some()) {
        return Ok(());
    }
    Err(format!("the endpoint `{endpoint}` is not an http:// or https:// address"))
}

/// Without credentials the library asks EC2's metadata service, which has none for another service.
fn check_credentials(builder: &AmazonS3Builder, endpoint: &str) -> Result<(), String> {
    let has = |key| builder.get_config_value(&key).is_some_and(|value| !value.is_empty());
    let missing = match (has(Key::AccessKeyId), has(Key::SecretAccessKey)) {
        (true, true) => return Ok(()),
        (true, false) => "AWS_SECRET_ACCESS_KEY is",
        (false, true) => "AWS_ACCESS_KEY_ID is",
        _ if has(Key::WebIdentityTokenFile) && has(Key::RoleArn) => return Ok(()),
        _ if has(Key::ContainerCredentialsRelativeUri) => return Ok(()),
        _ if has(Key::ContainerCredentialsFullUri) && has(Key::ContainerAuthorizationTokenFile) => {
            return Ok(());
        }
        _ => "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY are",
    };
    Err(format!("{missing} not set, and the endpoint {endpoint} needs both keys"))
}

fn classify(error: Error) -> ObjectError {
    let text = causes(&error);
    match error {
        Error::NotFound { .. } => ObjectError::NotFound,
        // The library gives no way to the status.
        Error::Generic { .. } if text.contains("507 Insufficient Storage") => {
            ObjectError::Full(text)
        }
        // The service has answered, and would answer the same again.
        Error::Generic { .. }
            if text.contains("NotImplemented") || text.contains("non-partial") =>
        {
            ObjectError::Refused(text)
        }
        Error::Generic { .. } | Error::JoinError { .. } => ObjectError::Failed(text),
        _ => ObjectError::Refused(text),
    }
}

impl Objects for S3 {
    fn get(&self, name: &str, part: Part) -> Try<Got> {
        self.run(name, |client, path| async move {
            let (start, range) = match part {
                Part::Range(range) => (range.start, GetRange::Bounded(range)),
                Part::End(length) => (0, GetRange::Suffix(length)),
            };
            let options = GetOptions { range: Some(range), ..GetOptions::default() };
            match client.get_opts(&path, options).await {
                Ok(got) => Ok(Got { object_size: got.meta.size, bytes: got.bytes().await? }),
                // A range that starts past the end is an error like any other.
                Err(error @ Error::Generic { .. }) => match client.head(&path).await {
                    Ok(head) if head.size <= start => {
                        Ok(Got { object_size: head.size, bytes: Bytes::new() })
                    }
                    _ => Err(error),
                },
                Err(error) => Err(error),
            }
        })
    }

    fn put(&self, name: &str, bytes: Bytes) -> Try<()> {
        let payload = bytes.into();
        self.run(name, |client, path| async move { client.put(&path, payload).await.map(drop) })
    }

    fn initialise(&self, name: &str, bytes: Bytes) -> Try<()> {
        self.run(name, |client, path| async move {
            match client.put_opts(&path, bytes.clone().into(), PutMode::Create.into()).await {
                Err(Error::AlreadyExists { .. }) => Ok(()),
                // With AWS_CONDITIONAL_PUT=disabled.
                Err(Error::NotImplemented { .. }) => {
                    client.put(&path, bytes.into()).await.map(drop)
                }
                put => put.map(drop),
            }
        })
    }

    fn begin(&self, name: &str) -> Try<Draft> {
        let owned = name.to_owned();
        self.run(name, |client, path| async move {
            Ok(Draft { name: owned, token: client.create_multipart(&path).await? })
        })
    }

    fn put_part(&self, draft: &Draft, index: usize, _: u64, bytes: Bytes) -> Try<String> {
        let token = draft.token.clone();
        self.run(&draft.name, |client, path| async move {
            Ok(client.put_part(&path, &token, index, bytes.into()).await?.content_id)
        })
    }

    fn complete(&self, draft: &Draft, receipts: Vec<String>) -> Try<()> {
        let token = draft.token.clone();
        let parts = receipts.into_iter().map(|content_id| PartId { content_id }).collect();
        self.run(&draft.name, |client, path| async move {
            client.complete_multipart(&path, &token, parts).await.map(drop)
        })
    }

    fn abort(&self, draft: &Draft) -> Try<()> {
        let (name, token) = (&draft.name, draft.token.clone());
        self.run(name, |client, path| async move { client.abort_multipart(&path, &token).await })
    }

    fn delete(&self, names: Vec<String>) -> Try<()> {
        let paths: Vec<_> = names.iter().map(|name| Ok(self.path(name))).collect();
        self.run("", |client, _| async move {
            client.delete_stream(stream::iter(paths).boxed()).try_for_each(async |_| Ok(())).await
        })
    }

    fn list(&self, dir: &str) -> Try<Vec<Object>> {
        self.run(dir, |client, path| async move {
            // Not recursively, as another store may have its prefix within this one's.
            let objects = client.list_with_delimiter(Some(&path)).await?.objects.into_iter();
            let objects = objects.map(|object| Object {
                name: object.location.filename().unwrap_or_default().to_owned(),
                size: object.size,
                modified: object.last_modified.into(),
            });
            Ok(objects.collect())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_without_keys_is_refused() {
        let refusal = check_credentials(&AmazonS3Builder::new(), "http://127.0.0.1").unwrap_err();
        assert!(refusal.starts_with("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY are not set"));
    }
}
