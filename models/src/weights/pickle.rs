//! Reads a pickle as data. Nothing in it is imported or called: a call is only noted.
//!
//! Objects refer to each other by index, so that no file can make them deep or many.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

/// A checkpoint has a few dozen for each tensor.
const MAX_OBJECTS: usize = 1 << 22;

pub(super) type Id = usize;

#[derive(Debug, PartialEq)]
pub(super) enum Object<'a> {
    None,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(&'a str),
    /// Bytes, or an integer of over 64 bits.
    Opaque,
    /// A list, a tuple or a set.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Global {
        module: &'a str,
        name: &'a str,
    },
    Call {
        function: Id,
        arguments: Id,
    },
    /// Stands for something that is kept outside the pickle.
    Persistent(Id),
}

pub(super) struct Pickle<'a> {
    pub(super) objects: Vec<Object<'a>>,
    pub(super) root: Id,
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

pub(super) fn read(bytes: &[u8]) -> Result<Pickle<'_>> {
    let mut machine = Machine { rest: bytes, ..Machine::default() };
    loop {
        let at = bytes.len() - machine.rest.len();
        match machine.take(1)?[0] {
            b'.' => return Ok(Pickle { root: machine.pop()?, objects: machine.objects }),
            code => machine.obey(code).with_context(|| format!("at byte {at} of its pickle"))?,
        }
    }
}

impl<'a> Machine<'a> {
    fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        self.rest.split_off(..usize::try_from(len)?).context("its pickle is cut short")
    }

    fn unsigned(&mut self, len: u64) -> Result<u64> {
        Ok(self.take(len)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Bytes that follow their count, which is `len` bytes long.
    fn counted(&mut self, len: u64) -> Result<&'a [u8]> {
        let count = self.unsigned(len)?;
        self.take(count)
    }

    fn line(&mut self) -> Result<&'a str> {
        let len = self.rest.iter().take_while(|&&byte| byte != b'\n').count();
        Ok(str::from_utf8(&self.take(len as u64 + 1)?[..len])?)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().context("the stack is empty")
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().context("the stack is empty")
    }

    /// The last `count` objects, or else those since the last mark.
    fn pop_many(&mut self, count: Option<usize>) -> Result<Vec<Id>> {
        let len = self.stack.len();
        let start = count.map_or_else(|| self.marks.pop(), |count| len.checked_sub(count));
        Ok(self.stack.split_off(start.filter(|&it| it <= len).context("the stack is too short")?))
    }

    fn pop_text(&mut self) -> Result<&'a str> {
        let id = self.pop()?;
        let Object::Text(text) = self.objects[id] else { bail!("a name is not text") };
        Ok(text)
    }

    fn extend(&mut self, count: Option<usize>) -> Result<()> {
        let (more, target) = (self.pop_many(count)?, self.top()?);
        match &mut self.objects[target] {
            Object::List(items) | Object::Dict(items) => items.extend(more),
            // Such as an OrderedDict, which is made empty and then filled.
            call @ Object::Call { .. } => *call = Object::Dict(more),
            _ => bail!("something is added to what is no container"),
        }
        Ok(())
    }

    /// The codes are those of Python's `pickletools`, in the binary protocols 2 to 5.
    fn obey(&mut self, code: u8) -> Result<()> {
        let sizes = [self.objects.len(), self.stack.len(), self.marks.len(), self.memo.len()];
        ensure!(sizes.iter().all(|&it| it < MAX_OBJECTS), "it has over {MAX_OBJECTS} objects");
        let made = match code {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Bool(code == 0x88),
            b'K' => Object::Integer(self.unsigned(1)? as i64),
            b'M' => Object::Integer(self.unsigned(2)? as i64),
            b'J' => Object::Integer((self.unsigned(4)? as i32).into()),
            0x8a => match self.counted(1)? {
                bytes if bytes.len() > 8 => Object::Opaque,
                bytes => {
                    let sign = if bytes.last().is_some_and(|&top| top >= 0x80) { -1 } else { 0 };
                    let add = |number: i64, &byte: &u8| number << 8 | i64::from(byte);
                    Object::Integer(bytes.iter().rev().fold(sign, add))
                }
            },
            b'G' => Object::Float(f64::from_bits(self.unsigned(8)?.swap_bytes())),
            b'X' | b'T' => Object::Text(str::from_utf8(self.counted(4)?)?),
            0x8c | b'U' => Object::Text(str::from_utf8(self.counted(1)?)?),
            b'B' => self.counted(4).map(|_| Object::Opaque)?,
            b'C' => self.counted(1).map(|_| Object::Opaque)?,
            b']' | b')' | 0x8f => Object::List(Vec::new()),
            b't' | 0x91 => Object::List(self.pop_many(None)?),
            0x85..=0x87 => Object::List(self.pop_many(Some(usize::from(code - 0x84)))?),
            b'}' => Object::Dict(Vec::new()),
            b'c' => Object::Global { module: self.line()?, name: self.line()? },
            0x93 => Object::Global { name: self.pop_text()?, module: self.pop_text()? },
            b'R' | 0x81 => Object::Call { arguments: self.pop()?, function: self.pop()? },
            b'Q' => Object::Persistent(self.pop()?),
            _ => return self.rearrange(code),
        };
        self.stack.push(self.objects.len());
        self.objects.push(made);
        Ok(())
    }

    /// The codes that make no object.
    fn rearrange(&mut self, code: u8) -> Result<()> {
        let index_bytes = if matches!(code, b'q' | b'h') { 1 } else { 4 };
        match code {
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            b'(' => self.marks.push(self.stack.len()),
            // An object's state is of no use to us.
            b'0' | b'b' => _ = self.pop()?,
            b'a' => self.extend(Some(1))?,
            b's' => self.extend(Some(2))?,
            b'e' | b'u' | 0x90 => self.extend(None)?,
            0x94 => _ = self.memo.insert(self.memo.len() as u64, self.top()?),
            b'q' | b'r' => {
                let index = self.unsigned(index_bytes)?;
                self.memo.insert(index, self.top()?);
            }
            b'h' | b'j' => {
                let index = self.unsigned(index_bytes)?;
                self.stack.push(*self.memo.get(&index).context("an object is unknown")?);
            }
            _ => bail!("the code {code:#04x} is not one that torch.save writes"),
        }
        Ok(())
    }
}

impl<'a> Pickle<'a> {
    pub(super) fn list(&self, id: Id) -> Option<&[Id]> {
        if let Object::List(items) = &self.objects[id] { Some(items) } else { None }
    }

    pub(super) fn integer(&self, id: Id) -> Option<i64> {
        if let Object::Integer(number) = self.objects[id] { Some(number) } else { None }
    }

    pub(super) fn text(&self, id: Id) -> Option<&'a str> {
        if let Object::Text(text) = self.objects[id] { Some(text) } else { None }
    }

    /// A dictionary's entries whose keys are text. Anything else has none.
    pub(super) fn entries(&self, id: Id) -> impl Iterator<Item = (&'a str, Id)> {
        let items = if let Object::Dict(items) = &self.objects[id] { &items[..] } else { &[] };
        items.as_chunks().0.iter().filter_map(|&[key, value]| Some((self.text(key)?, value)))
    }

    pub(super) fn get(&self, id: Id, key: &str) -> Option<Id> {
        self.entries(id).filter(|(name, _)| *name == key).last().map(|(_, value)| value)
    }
}
