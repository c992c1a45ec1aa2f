//! The client's replies as JSON, so that a test names each field as the API's documents do.

use serde::Serialize;
use serde_json::{Value, json};

pub trait AsJson<E> {
    fn json(self) -> Result<Value, E>;
}

impl<T: Serialize, E> AsJson<E> for Result<T, E> {
    fn json(self) -> Result<Value, E> {
        self.map(|reply| json!(reply))
    }
}

pub trait AsRows<E> {
    fn rows(self) -> Result<Vec<Value>, E>;
}

impl<T: Serialize, E> AsRows<E> for Result<Vec<T>, E> {
    fn rows(self) -> Result<Vec<Value>, E> {
        self.map(|items| items.iter().map(|item| json!(item)).collect())
    }
}
