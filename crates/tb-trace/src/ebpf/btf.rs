//! Finds field offsets in the kernel's BTF. General parsers take tens of times as long, as they
//! build every type; this indexes the file and reads only the structs asked for.

use foldhash::HashMap;

const STRUCT: u32 = 4;
const UNION: u32 = 5;
const FUNCTION: u32 = 12;
const QUALIFIERS: [u32; 5] = [8, 9, 10, 11, 18];

/// By kind: the words that follow a type's own three, as a fixed number and a number per member.
const TRAILING_WORDS: [(usize, usize); 20] = [
    (0, 0),
    (1, 0),
    (0, 0),
    (3, 0),
    (0, 3),
    (0, 3),
    (0, 2),
    (0, 0),
    (0, 0),
    (0, 0),
    (0, 0),
    (0, 0),
    (0, 0),
    (0, 2),
    (1, 0),
    (0, 3),
    (0, 0),
    (1, 0),
    (0, 0),
    (0, 3),
];

type Word = [u8; 4];

fn number(word: Word) -> u32 {
    u32::from_ne_bytes(word)
}

#[derive(Clone, Copy)]
struct Type<'a>(&'a [Word]);

impl Type<'_> {
    fn kind(self) -> u32 {
        number(self.0[1]) >> 24 & 0x1f
    }

    /// A struct's size, or the type that a qualifier applies to.
    fn size_or_type(self) -> u32 {
        number(self.0[2])
    }
}

pub(super) struct Btf<'a> {
    /// From id 1.
    types: Vec<Type<'a>>,
    structs: HashMap<&'a [u8], Type<'a>>,
    strings: &'a [u8],
}

impl<'a> Btf<'a> {
    pub(super) fn index(file: &'a [u8]) -> Option<Self> {
        let header: [Word; 6] = *file.as_chunks().0.first_chunk()?;
        let [_, start, types_at, types_size, strings_at, strings_size] =
            header.map(|word| number(word) as usize);
        let mut words = file.get(start + types_at..)?.get(..types_size)?.as_chunks().0;
        let strings = file.get(start + strings_at..)?.get(..strings_size)?;
        let mut btf = Self { types: Vec::new(), structs: HashMap::default(), strings };
        while let Some(head) = words.get(..3) {
            let members = number(head[1]) as usize & 0xffff;
            let (fixed, each) = *TRAILING_WORDS.get(Type(head).kind() as usize)?;
            let (this, rest) = words.split_at_checked(3 + fixed + each * members)?;
            if Type(this).kind() == STRUCT {
                btf.structs.entry(btf.name(this[0])).or_insert(Type(this));
            }
            btf.types.push(Type(this));
            words = rest;
        }
        Some(btf)
    }

    fn name(&self, offset: Word) -> &'a [u8] {
        let rest = self.strings.get(number(offset) as usize..).unwrap_or_default();
        rest.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    fn unqualified(&self, id: u32) -> Option<Type<'a>> {
        let found = *self.types.get((id as usize).checked_sub(1)?)?;
        if QUALIFIERS.contains(&found.kind()) {
            self.unqualified(found.size_or_type())
        } else {
            Some(found)
        }
    }

    /// A member's offset in bytes and its type, looking inside anonymous structs and unions.
    fn member(&self, owner: Type<'a>, wanted: &str) -> Option<(u32, Type<'a>)> {
        let members = if matches!(owner.kind(), STRUCT | UNION) { &owner.0[3..] } else { &[] };
        members.as_chunks().0.iter().find_map(|&[name, id, bits]| {
            let (offset, member) = ((number(bits) & 0xff_ffff) / 8, self.unqualified(number(id))?);
            match self.name(name) {
                b"" => self.member(member, wanted).map(|(inner, found)| (offset + inner, found)),
                name => (name == wanted.as_bytes()).then_some((offset, member)),
            }
        })
    }

    fn id(&self, kind: u32, name: &str) -> Option<u32> {
        let is_it = |known: &Type| known.kind() == kind && self.name(known.0[0]) == name.as_bytes();
        self.types.iter().position(is_it).map(|index| index as u32 + 1)
    }

    pub(super) fn struct_id(&self, name: &str) -> Option<u32> {
        self.id(STRUCT, name)
    }

    pub(super) fn function_id(&self, name: &str) -> Option<u32> {
        self.id(FUNCTION, name)
    }

    /// The offset of `struct.member.member`, or the size of a bare `struct`.
    pub(super) fn locate(&self, path: &str) -> Option<u32> {
        let mut names = path.split('.').peekable();
        let top = *self.structs.get(names.next()?.as_bytes())?;
        if names.peek().is_none() {
            return Some(top.size_or_type());
        }
        let step = |(offset, owner), name| {
            self.member(owner, name).map(|(inner, found)| (offset + inner, found))
        };
        names.try_fold((0, top), step).map(|(offset, _)| offset)
    }
}
