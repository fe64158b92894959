//! Where an entry comes from, and whose it is.

use std::{fmt, str::FromStr};

/// The name of the token that wrote a list. Each writer has lists of its own, so none can overwrite another's ban.
///
/// The list with no writer holds no bans. Its removals, and its time of replacement, count for every writer.
pub type Writer = Option<String>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    Allow,
    Manual(Writer),
    Auto,
    List(String, Writer),
    /// The last known members of a watched set.
    Set(String),
    /// A feed's last good list.
    Feed(String),
}

impl Source {
    /// Whether the list only mirrors one that somebody else keeps.
    pub fn is_copy(&self) -> bool {
        matches!(self, Self::Set(_) | Self::Feed(_))
    }

    pub fn writer(&self) -> Option<&str> {
        match self {
            Self::Manual(writer) | Self::List(_, writer) => writer.as_deref(),
            _ => None,
        }
    }

    pub fn is_for_all_writers(&self) -> bool {
        matches!(self, Self::Manual(None) | Self::List(_, None))
    }

    /// The same source under another writer, if it is one that has writers.
    pub fn by(&self, writer: Option<&str>) -> Self {
        let writer = writer.map(str::to_owned);
        match self {
            Self::Manual(_) => Self::Manual(writer),
            Self::List(name, _) => Self::List(name.clone(), writer),
            other => other.clone(),
        }
    }

    /// Whether this is `whole`, or one writer's part of it.
    pub fn is_part_of(&self, whole: &Self) -> bool {
        match (self, whole) {
            (Self::Manual(_), Self::Manual(None)) => true,
            (Self::List(name, _), Self::List(other, None)) => name == other,
            _ => self == whole,
        }
    }
}

/// Without its writer, as users name it.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allow => f.write_str("allow"),
            Self::Manual(_) => f.write_str("manual"),
            Self::Auto => f.write_str("auto"),
            Self::List(name, _) => write!(f, "list:{name}"),
            Self::Set(key) => write!(f, "set:{key}"),
            Self::Feed(name) => write!(f, "feed:{name}"),
        }
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.split_once(':')) {
            ("allow", _) => Ok(Self::Allow),
            ("manual", _) => Ok(Self::Manual(None)),
            ("auto", _) => Ok(Self::Auto),
            (_, Some(("list", name))) => Ok(Self::List(name.to_owned(), None)),
            (_, Some(("feed", name))) => Ok(Self::Feed(name.to_owned())),
            (_, Some(("set", key))) => Ok(Self::Set(key.to_owned())),
            _ => Err(format!(
                "source {text:?}: it must be manual, auto, list:NAME, set:KEY or feed:NAME"
            )),
        }
    }
}
