//! Reads `multipart/form-data` as a stream, keeping the directories in a file's name.

use std::io::{self, ErrorKind, Read};

use memchr::memmem;

const READ_SIZE: usize = 64 << 10;
const HEADERS_LIMIT: usize = 32 << 10;

#[derive(Debug, PartialEq, Eq)]
pub struct Part {
    pub name: Option<String>,
    pub filename: Option<String>,
}

/// Reading from it gives the content of the current part.
pub struct Multipart<R> {
    source: R,
    delimiter: Vec<u8>,
    buffer: Vec<u8>,
    /// Where the unread bytes of the buffer start.
    start: usize,
    /// How many of them are known to be content.
    content: usize,
}

impl<R: Read> Multipart<R> {
    pub fn new(source: R, boundary: &str) -> Self {
        let delimiter = format!("\r\n--{boundary}").into_bytes();
        // With this the first delimiter looks like the others.
        Self { source, delimiter, buffer: b"\r\n".to_vec(), start: 0, content: 0 }
    }

    /// Skips what is left of the current part.
    pub fn next_part(&mut self) -> io::Result<Option<Part>> {
        io::copy(self, &mut io::sink())?;
        self.start += self.delimiter.len();
        if self.buffer[self.start..].starts_with(b"--") {
            return Ok(None);
        }
        let size = loop {
            match memmem::find(&self.buffer[self.start..], b"\r\n\r\n") {
                Some(size) => break size,
                None if self.buffer.len() - self.start > HEADERS_LIMIT => {
                    return Err(io::Error::other("the headers of a part are too long"));
                }
                None => self.fill()?,
            }
        };
        let headers = String::from_utf8_lossy(&self.buffer[self.start..][..size]);
        self.start += size + 4;
        let mut fields = headers.split("\r\n").filter_map(|line| line.split_once(':'));
        let disposition = fields.find(|(name, _)| name.eq_ignore_ascii_case("content-disposition"));
        let disposition = disposition.map_or("", |(_, value)| value);
        let filename =
            extended_filename(disposition).or_else(|| parameter(disposition, "filename"));
        Ok(Some(Part { name: parameter(disposition, "name"), filename }))
    }

    /// Reads past whatever follows the last part.
    pub fn finish(mut self) -> io::Result<()> {
        io::copy(&mut self.source, &mut io::sink()).map(drop)
    }

    /// Reads on from the source, which must hold more: the last delimiter has not come yet.
    fn fill(&mut self) -> io::Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let kept = self.buffer.len();
        self.buffer.resize(kept + READ_SIZE, 0);
        let size = self.source.read(&mut self.buffer[kept..]);
        self.buffer.truncate(kept + *size.as_ref().unwrap_or(&0));
        match size? {
            0 => Err(io::Error::new(ErrorKind::UnexpectedEof, "the form has no closing boundary")),
            _ => Ok(()),
        }
    }

    /// How many unread bytes are surely content. None are only when a delimiter comes next.
    fn scan(&mut self) -> io::Result<usize> {
        loop {
            let unread = &self.buffer[self.start..];
            let size = match memmem::find(unread, &self.delimiter) {
                Some(0) => match unread[self.delimiter.len()..].first_chunk() {
                    Some(b"--" | b"\r\n" | [b' ' | b'\t', _]) => return Ok(0),
                    // The boundary is only the start of a longer word.
                    Some(_) => 1,
                    None => 0,
                },
                Some(at) => at,
                None => unread.len().saturating_sub(self.delimiter.len()),
            };
            if size > 0 {
                return Ok(size);
            }
            self.fill()?;
        }
    }
}

impl<R: Read> Read for Multipart<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.content == 0 {
            self.content = self.scan()?;
        }
        let size = self.content.min(out.len());
        out[..size].copy_from_slice(&self.buffer[self.start..][..size]);
        self.start += size;
        self.content -= size;
        Ok(size)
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
        let (mut form, mut files) = (Multipart::new(Trickle(form, step), "edge"), Vec::new());
        while let Some(part) = form.next_part()? {
            let mut content = Vec::new();
            form.read_to_end(&mut content)?;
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
        let near_misses = vec!["\r\n", "--", "\r\n--edg", "\r\n--edgeX", "\r", "x", "\0"];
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
