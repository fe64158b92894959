//! HTTP messages as bytes, and back. Nothing here does I/O or knows the policy.
//!
//! It is as strict as RFC 9112: a message that two programs could frame differently is refused, and
//! one that is accepted is written out in the one spelling that all read alike.

mod body;
mod head;
pub mod http2;
mod name;
mod normalise;
mod read;
mod write;

#[cfg(test)]
mod tests;

pub use self::{
    body::{Decoder, Encoder, Found, Framing, Piece},
    head::{Field, Head},
    name::Name,
    read::HeadReader,
};

/// Why a message cannot be passed on.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("{}", self.text())]
pub enum Flaw {
    Syntax,
    TooLarge,
    Target,
    Host,
    Length,
    Coding,
    Body,
}

impl Flaw {
    pub fn text(self) -> &'static str {
        match self {
            Self::Syntax => "the header is not valid HTTP",
            Self::TooLarge => "the header is too large",
            Self::Target => "the request's target must be a path",
            Self::Host => "the request must have one valid Host",
            Self::Length => "the body's length is not clear",
            Self::Coding => "the only transfer coding that is supported is chunked",
            Self::Body => "the body is broken or incomplete",
        }
    }
}
