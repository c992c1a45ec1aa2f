//! Trying a service before it is trusted with a store. Some that call themselves compatible with
//! S3, such as Alibaba's OSS, differ in requests that would otherwise first be made much later.

use bytes::Bytes;

use super::Shared;
use super::objects::{ObjectError, Part};

const CONTENTS: &[u8] = b"0123456789";

impl Shared {
    pub(super) fn try_out(&self) -> Result<(), String> {
        let (objects, patience) = (self.objects(), self.config.patience);
        let name = format!("trial-{}", aenv_types::random_hex::<8>());
        let cannot =
            |what: &str, error: ObjectError| format!("it cannot {what}, as S3 can: {error}");
        let write = || objects.initialise(&name, Bytes::from_static(CONTENTS));
        self.retrying(patience, write).map_err(|error| match error {
            ObjectError::Refused(_) => {
                cannot("write an object on the condition that it is new", error)
            }
            _ => error.to_string(),
        })?;
        let read = |(part, wanted): (Part, &[u8])| match self
            .retrying(patience / 3, || objects.get(&name, part.clone()))?
            .bytes
            == wanted
        {
            true => Ok(()),
            false => Err(ObjectError::Refused("it sends other bytes".into())),
        };
        let read = [(Part::End(64), CONTENTS), (Part::Range(4..64), &CONTENTS[4..])]
            .into_iter()
            .try_for_each(read);
        let deleted = self
            .retrying(patience, || objects.delete(vec![name.clone(), format!("{name}-absent")]));
        read.map_err(|error| cannot("read a range that is longer than its object", error))?;
        deleted.map_err(|error| cannot("delete several objects in one request", error))
    }
}
