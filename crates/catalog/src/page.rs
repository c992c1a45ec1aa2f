//! Lists that come a page at a time, ordered by a time and then an id.

use std::fmt;
use std::str::FromStr;

use serde::de::DeserializeOwned;

use crate::database::{Database, Query, Result, decode, indexable, set_aside};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    #[default]
    NewestFirst,
    OldestFirst,
}

/// The last row of a page. Rows that come or go do not shift the next one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    pub(crate) micros: i64,
    pub(crate) id: String,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.micros, self.id)
    }
}

impl FromStr for Cursor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('_').and_then(|(micros, id)| Some((micros.parse().ok()?, id)));
        let (micros, id) = parts.ok_or("it is not a token that this server gave")?;
        Ok(Self { micros, id: id.to_owned() })
    }
}

#[derive(Clone, Debug)]
pub struct PageRequest {
    pub order: Order,
    pub after: Option<Cursor>,
    pub limit: u32,
}

impl PageRequest {
    pub const ALL: Self = Self { order: Order::NewestFirst, after: None, limit: u32::MAX };

    /// Ends a query that has a `WHERE`. It asks for one row more, to learn whether a page follows.
    pub(crate) fn finish(&self, query: &mut Query, time: &'static str, id: &'static str) {
        let (beyond, direction) = match self.order {
            Order::NewestFirst => (") < (", " DESC"),
            Order::OldestFirst => (") > (", " ASC"),
        };
        if let Some(after) = &self.after {
            query.push(" AND (").push(time).push(", ").push(id).push(beyond);
            query.push_bind(after.micros).push(", ").push_bind(after.id.clone()).push(")");
        }
        query.push(" ORDER BY ").push(time).push(direction).push(", ").push(id).push(direction);
        query.push(" LIMIT ").push_bind(i64::from(self.limit) + 1);
    }

    /// Reads one page of a query that selects the columns `time` and `id`, and then a JSON record.
    pub(crate) async fn records<T: DeserializeOwned>(
        &self,
        mut query: Query,
        time: &'static str,
        id: &'static str,
        db: &Database,
    ) -> Result<Page<T>> {
        self.finish(&mut query, time, id);
        let rows: Vec<(i64, String, String)> = query.rows(db.reader()).await?;
        let cursor =
            |(micros, id, _): &(i64, String, _)| Cursor { micros: *micros, id: id.clone() };
        Ok(self.page(rows, cursor, |(_, id, record)| set_aside(decode(&id, &record))))
    }

    pub(crate) fn page<R, T>(
        &self,
        mut rows: Vec<R>,
        cursor: impl Fn(&R) -> Cursor,
        read: impl Fn(R) -> Option<T>,
    ) -> Page<T> {
        let more = rows.len() > self.limit as usize;
        rows.truncate(self.limit as usize);
        let next = rows.last().filter(|_| more).map(cursor);
        Page { items: rows.into_iter().filter_map(read).collect(), next }
    }
}

/// Adds the condition that `column`, which holds ids, begins with `prefix`.
pub(crate) fn begins_with(query: &mut Query, column: &'static str, prefix: Option<&str>) {
    if let Some(prefix) = prefix.map(indexable) {
        query.push(" AND ").push(column).push(" BETWEEN ").push_bind(&prefix);
        query.push(" AND ").push_bind(prefix + "~");
    }
}

#[derive(Debug)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Absent on the last page.
    pub next: Option<Cursor>,
}
