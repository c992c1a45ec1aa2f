//! Files in a sandbox. A relative path starts at the user's home.

use std::io;

use aenv_types::archive;
use bytes::Bytes;
use futures_util::Stream;
use reqwest::{Body, Method, RequestBuilder, Response, header};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, Result, Sandbox, reply};

/// What a guest says of a file. Nothing in it is checked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    pub name: String,
    pub path: String,
    #[serde(rename = "type")]
    kind: String,
    /// A 64-bit number is a string in protobuf's JSON.
    size: String,
    /// The lowest nine bits; a link has its target's.
    pub mode: u32,
    pub is_symlink: bool,
    /// Where the link leads in the end, or its own text if it leads nowhere.
    pub symlink_target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    /// A device, a socket, a pipe, or a link that leads nowhere.
    Other,
}

impl Entry {
    /// The kind of file. A link has that of its target.
    pub fn kind(&self) -> Kind {
        match self.kind.as_str() {
            "FILE_TYPE_FILE" => Kind::File,
            "FILE_TYPE_DIRECTORY" => Kind::Directory,
            _ => Kind::Other,
        }
    }

    pub fn size(&self) -> u64 {
        self.size.parse().unwrap_or(0)
    }
}

impl Sandbox {
    /// Its files as `user` names and owns them, or the default user.
    pub fn files<'a>(&'a self, user: Option<&'a str>) -> Files<'a> {
        Files { sandbox: self, user }
    }

    pub async fn read_file(&self, path: &str) -> Result<Vec<u8>> {
        let response = self.files(None).download(path).await?.0;
        Ok(response.bytes().await.map_err(Error::broken)?.into())
    }

    /// Makes missing parents.
    pub async fn write_file(&self, path: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.files(None).write(path, bytes.as_ref().to_vec().into()).await.map(drop)
    }
}

/// How [`Sandbox::unpack`] treats files.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unpacking<'a> {
    /// They become this user's, whatever the tar says.
    pub owner: Option<&'a str>,
    /// A file may take the place of a directory.
    pub replaces: bool,
}

impl Sandbox {
    /// A tar of `path`, which starts at `/`, and the header [`archive::STAT_HEADER`] that describes it.
    /// With the method HEAD there is only the header.
    pub async fn pack(&self, method: Method, path: &str) -> Result<(String, Download)> {
        let response =
            self.client.send(self.agent(method, archive::PATH).query(&[("path", path)])).await?;
        let stat = response.headers().get(archive::STAT_HEADER).and_then(|stat| stat.to_str().ok());
        Ok((
            stat.ok_or_else(|| Error::reply("it describes no file"))?.to_owned(),
            Download(response),
        ))
    }

    /// Unpacks a tar, plain or in gzip, into a directory that exists.
    pub async fn unpack(
        &self,
        directory: &str,
        Unpacking { owner, replaces }: Unpacking<'_>,
        tar: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        let query =
            [("path", Some(directory)), ("owner", owner), ("replaces", replaces.then_some(""))];
        let request = self.agent(Method::PUT, archive::PATH).query(&query);
        self.client.send(request.body(Body::wrap_stream(tar))).await.map(drop)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Files<'a> {
    sandbox: &'a Sandbox,
    user: Option<&'a str>,
}

impl Files<'_> {
    fn content(&self, method: Method, path: &str) -> RequestBuilder {
        self.sandbox.agent(method, "/files").query(&[("path", Some(path)), ("username", self.user)])
    }

    async fn write(&self, path: &str, body: Body) -> Result<String> {
        let request = self.content(Method::POST, path);
        let request = request.header(header::CONTENT_TYPE, "application/octet-stream").body(body);
        let written: Value = reply::json(self.sandbox.client.send(request).await?).await?;
        written[0]["path"].as_str().map(Into::into).ok_or_else(|| Error::reply("it has no `path`"))
    }

    /// Makes missing parents, and gives the file's absolute path.
    pub async fn upload(
        &self,
        path: &str,
        content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<String> {
        self.write(path, Body::wrap_stream(content)).await
    }

    pub async fn download(&self, path: &str) -> Result<Download> {
        self.sandbox.client.send(self.content(Method::GET, path)).await.map(Download)
    }

    async fn call<T: DeserializeOwned>(&self, method: &str, message: Value) -> Result<T> {
        self.sandbox.call(&format!("/filesystem.Filesystem/{method}"), self.user, &message).await
    }

    /// `None` if nothing is there.
    pub async fn stat(&self, path: &str) -> Result<Option<Entry>> {
        #[derive(Deserialize)]
        struct Found {
            entry: Entry,
        }
        match self.call("Stat", json!({"path": path})).await {
            Ok(Found { entry }) => Ok(Some(entry)),
            Err(error) if error.error_code() == Some("not_found") => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The directory's own entries, in the order of their names.
    pub async fn list(&self, path: &str) -> Result<Vec<Entry>> {
        #[derive(Deserialize)]
        struct Listing {
            #[serde(default)]
            entries: Vec<Entry>,
        }
        Ok(self.call::<Listing>("ListDir", json!({"path": path, "depth": 1})).await?.entries)
    }

    /// Makes it and its parents, and says whether it is new.
    pub async fn make_dir(&self, path: &str) -> Result<bool> {
        match self.call::<Value>("MakeDir", json!({"path": path})).await {
            Err(error) if error.error_code() == Some("already_exists") => Ok(false),
            made => made.map(|_| true),
        }
    }

    /// Removes it and all that is in it, if it is there. A link goes, and not its target.
    pub async fn remove(&self, path: &str) -> Result<()> {
        self.call::<Value>("Remove", json!({"path": path})).await.map(drop)
    }
}

/// A file's content on its way.
#[derive(Debug)]
pub struct Download(Response);

impl Download {
    /// `None` at the file's end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        self.0.chunk().await.map_err(Error::broken)
    }
}
