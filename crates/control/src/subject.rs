//! The form that the types of [`Control`](crate::Control)'s fields share.

/// Declares a type that acts on one subject for one caller. It holds the parts that are listed, and
/// dereferences to the caller's [`Records`](crate::Records).
macro_rules! subject {
    ($(#[$doc:meta])* $visibility:vis struct $name:ident { $($field:ident: $part:ty),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        $visibility struct $name {
            records: $crate::records::Records,
            $($field: $part),*
        }

        impl $name {
            #[allow(clippy::too_many_arguments, reason = "there is one for each part")]
            pub(crate) fn new(records: &$crate::records::Records, $($field: &$part),*) -> Self {
                Self { records: records.clone(), $($field: $field.clone()),* }
            }
        }

        impl std::ops::Deref for $name {
            type Target = $crate::records::Records;

            fn deref(&self) -> &Self::Target {
                &self.records
            }
        }
    };
}
