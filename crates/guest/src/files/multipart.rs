//! Reads `multipart/form-data` as a stream, keeping the directories in a file's name.

use std::io::{self, Read};
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, stream};

const READ_SIZE: usize = 64 << 10;

pub struct Form<'a>(multer::Multipart<'a>);

/// Reading from it gives its content.
pub struct Part<'a> {
    pub name: Option<String>,
    pub filename: Option<String>,
    field: multer::Field<'a>,
    piece: Bytes,
}

/// Runs the parser, which only ever waits in order to read the next piece of its source.
fn wait<T>(work: impl Future<Output = multer::Result<T>>) -> io::Result<T> {
    let (mut work, mut context) = (std::pin::pin!(work), Context::from_waker(Waker::noop()));
    loop {
        if let Poll::Ready(outcome) = work.poll_unpin(&mut context) {
            return outcome.map_err(|error| io::Error::other(aenv_types::causes(&error)));
        }
    }
}

impl<'a> Form<'a> {
    pub fn new(mut source: impl Read + Send + 'a, boundary: &str) -> Self {
        // The parser buffers all that is ready, so it is told to wait after each piece.
        let mut has_read = false;
        let pieces = stream::poll_fn(move |_| {
            has_read = !has_read;
            if !has_read {
                return Poll::Pending;
            }
            let mut piece = Vec::with_capacity(READ_SIZE);
            let size = (&mut source).take(READ_SIZE as u64).read_to_end(&mut piece);
            Poll::Ready(size.map(|size| (size > 0).then_some(piece)).transpose())
        });
        Self(multer::Multipart::new(pieces, boundary))
    }

    /// Skips what is left of the previous part, which must have been dropped.
    pub fn next_part(&mut self) -> io::Result<Option<Part<'a>>> {
        let Some(field) = wait(self.0.next_field())? else { return Ok(None) };
        // The library's own reading of a name keeps a doubled backslash, and lacks `filename*`.
        let header = field.headers().get("content-disposition");
        let header = String::from_utf8_lossy(header.map_or(&[], |it| it.as_bytes()));
        let filename = extended_filename(&header).or_else(|| parameter(&header, "filename"));
        Ok(Some(Part { name: parameter(&header, "name"), filename, field, piece: Bytes::new() }))
    }
}

impl Read for Part<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty()
            && let Some(piece) = wait(self.field.chunk())?
        {
            self.piece = piece;
        }
        (&mut self.piece).reader().read(out)
    }
}

/// A parameter of a header such as `form-data; name="file"`.
pub fn parameter(header: &str, wanted: &str) -> Option<String> {
    let mut rest = header.split_once(';')?.1;
    loop {
        let (name, after) = rest.split_once('=')?;
        let (value, after) = match after.trim_start().strip_prefix('"') {
            Some(quoted) => unquote(quoted)?,
            None => {
                let (token, after) = after.split_at(after.find(';').unwrap_or(after.len()));
                (token.trim().to_owned(), after)
            }
        };
        if name.trim().eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
        rest = after.split_once(';')?.1;
    }
}

/// A backslash escapes only a quote or another backslash, as some clients leave theirs bare.
fn unquote(text: &str) -> Option<(String, &str)> {
    let (mut value, mut chars) = (String::new(), text.chars());
    loop {
        match chars.next()? {
            '"' => return Some((value, chars.as_str())),
            '\\' if chars.as_str().starts_with(['"', '\\']) => value.extend(chars.next()),
            other => value.push(other),
        }
    }
}

/// Reads `filename*=UTF-8''a%20b`.
fn extended_filename(disposition: &str) -> Option<String> {
    let value = parameter(disposition, "filename*")?;
    let encoded = value.splitn(3, '\'').nth(2)?;
    Some(percent_encoding::percent_decode_str(encoded).decode_utf8().ok()?.into_owned())
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Gives at most so many bytes a read.
    struct Trickle<'a>(&'a [u8], usize);

    impl Read for Trickle<'_> {
        fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
            let size = out.len().min(self.1);
            self.0.read(&mut out[..size])
        }
    }

    fn parse(form: &[u8], step: usize) -> io::Result<Vec<(String, Vec<u8>)>> {
        let (mut form, mut files) = (Form::new(Trickle(form, step), "edge"), Vec::new());
        while let Some(mut part) = form.next_part()? {
            let mut content = Vec::new();
            part.read_to_end(&mut content)?;
            files.push((part.filename.unwrap_or_default(), content));
        }
        Ok(files)
    }

    fn encode(files: &[(String, Vec<u8>)]) -> Vec<u8> {
        let mut form = Vec::new();
        for (name, content) in files {
            let name = name.replace('\\', "\\\\").replace('"', "\\\"");
            let disposition = format!("form-data; name=file; filename=\"{name}\"");
            form.extend(format!("--edge\r\nContent-Disposition: {disposition}\r\n\r\n").bytes());
            form.extend(content.iter().chain(b"\r\n"));
        }
        form.extend(b"--edge--");
        form
    }

    fn files() -> impl Strategy<Value = Vec<(String, Vec<u8>)>> {
        // A sender must choose a boundary that no line of the content begins with.
        let near_misses = vec!["\r\n", "--", "\r\n--edg", "\r", "x", "\0"];
        let content = vec(prop::sample::select(near_misses), 0..12).prop_map(|p| p.concat().into());
        vec(("[a-c/;=\"\\\\ é]{1,12}", content), 0..4)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 128, ..Default::default()
        })]

        #[test]
        fn files_survive_however_the_form_is_split(files in files(), step in 1usize..200) {
            prop_assert_eq!(parse(&encode(&files), step).unwrap(), files);
        }

        #[test]
        fn a_form_that_is_cut_short_is_an_error(files in files(), cut: prop::sample::Index) {
            let form = encode(&files);
            prop_assert!(parse(&form[..cut.index(form.len())], 50).is_err());
        }
    }

    #[test]
    fn an_extended_file_name_is_decoded() {
        let disposition = "form-data; filename=plain; filename*=UTF-8''dir/%C3%A9%20x";
        assert_eq!(extended_filename(disposition).unwrap(), "dir/é x");
    }
}
