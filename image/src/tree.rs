//! The names that the layers so far add up to.
//!
//! A whiteout hides only lower layers, and may come after entries of its own layer. So each name
//! knows which layer last had a use for it.

use std::collections::BTreeMap;

use crate::budget::{Allowance, MAX_DEPTH, MAX_LINKS, MAX_NAME};
use crate::erofs::{Attributes, Stored};
use crate::{Result, require};

pub const ROOT: usize = 0;

/// What each takes in memory, with the spare room of its collection.
const NAME_COST: usize = 96;
const LEAF_COST: usize = 96;
const FOLDER_COST: usize = 640;

/// Nothing leaves the two lists. What has been removed can no longer be reached from the root.
pub struct Tree {
    pub folders: Vec<Folder>,
    pub leaves: Vec<Leaf>,
    /// The one that is being added, counted from 1.
    pub layer: u16,
    memory: Allowance,
    lookups: Allowance,
}

pub struct Folder {
    pub attributes: Attributes,
    pub children: BTreeMap<Box<[u8]>, Node>,
    pub parent: usize,
    depth: u16,
    /// The last layer that had an entry for it.
    described: u16,
    /// The last layer that had an entry for it, or for anything below it.
    used: u16,
    /// Nothing below it comes from a layer before this.
    oldest: u16,
}

/// Anything but a folder. It may have several names.
pub struct Leaf {
    pub stored: Stored,
    /// Of a symbolic link.
    pub target: Option<Box<[u8]>>,
}

#[derive(Clone, Copy)]
pub enum Node {
    Folder(usize),
    Leaf { index: usize, layer: u16 },
}

/// What a path is being followed for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Add,
    Find,
    Hide,
}

impl Tree {
    pub fn new(memory: Allowance, lookups: Allowance) -> Self {
        let folders = vec![Folder::implied(ROOT, 0, 0)];
        Self { folders, leaves: Vec::new(), layer: 0, memory, lookups }
    }

    /// It keeps the contents of a folder that is there, and replaces anything else.
    pub fn add_folder(&mut self, path: &[&[u8]], attributes: Attributes) -> Result<()> {
        self.memory.spend(attributes.xattr_bytes() as u64)?;
        let mut index = ROOT;
        if let Some((name, parents)) = path.split_last() {
            let parent = self.make_parents(parents)?;
            index = match self.folders[parent].children.get(*name) {
                Some(&Node::Folder(index)) => index,
                _ => self.make_folder(parent, name)?,
            };
        }
        let folder = &mut self.folders[index];
        (folder.attributes, folder.described, folder.used) = (attributes, self.layer, self.layer);
        Ok(())
    }

    pub fn add_leaf(&mut self, path: &[&[u8]], leaf: Leaf) -> Result<()> {
        self.memory.spend((LEAF_COST + leaf.target.as_deref().map_or(0, <[u8]>::len)) as u64)?;
        self.leaves.push(leaf);
        self.name_leaf(path, self.leaves.len() - 1)
    }

    pub fn add_hard_link(&mut self, path: &[&[u8]], target: &[&[u8]]) -> Result<()> {
        let mut node = Some(Node::Folder(ROOT));
        if let Some((name, parents)) = target.split_last() {
            let parent = self.follow(parents, Purpose::Find)?;
            node = parent.and_then(|parent| self.folders[parent].children.get(*name).copied());
        }
        match node {
            Some(Node::Leaf { index, .. }) => self.name_leaf(path, index),
            Some(Node::Folder(_)) => Err("it is a hard link to a folder".into()),
            None => Err("it is a hard link to a file that the image lacks".into()),
        }
    }

    /// Removes what lower layers have at `name`, or with no name, all that they have in the folder.
    pub fn hide(&mut self, folder: &[&[u8]], name: Option<&[u8]>) -> Result<()> {
        let Some(folder) = self.follow(folder, Purpose::Hide)? else { return Ok(()) };
        let mut pending = Vec::new();
        match name {
            Some(name) => {
                let node = self.folders[folder].children.get(name).copied();
                if node.is_some_and(|node| !self.survives(node, &mut pending)) {
                    self.folders[folder].children.remove(name);
                }
            }
            None => pending.push(folder),
        }
        while let Some(index) = pending.pop() {
            // Otherwise a layer full of whiteouts could have the same tree walked for each.
            if std::mem::replace(&mut self.folders[index].oldest, self.layer) < self.layer {
                let mut children = std::mem::take(&mut self.folders[index].children);
                children.retain(|_, node| self.survives(*node, &mut pending));
                self.folders[index].children = children;
            }
        }
        Ok(())
    }

    /// A folder that outlives a whiteout keeps nothing of the lower one, and joins `to_clear`.
    fn survives(&mut self, node: Node, to_clear: &mut Vec<usize>) -> bool {
        let folder = match node {
            Node::Leaf { layer, .. } => return layer == self.layer,
            Node::Folder(index) if self.folders[index].used < self.layer => return false,
            Node::Folder(index) => {
                to_clear.push(index);
                &mut self.folders[index]
            }
        };
        if folder.described < self.layer {
            folder.attributes = Attributes::implied();
        }
        true
    }

    fn name_leaf(&mut self, path: &[&[u8]], index: usize) -> Result<()> {
        let (name, parents) = path.split_last().ok_or("the root must be a folder")?;
        let parent = self.make_parents(parents)?;
        self.insert(parent, name, Node::Leaf { index, layer: self.layer })
    }

    fn make_parents(&mut self, path: &[&[u8]]) -> Result<usize> {
        let parent = self.follow(path, Purpose::Add)?.ok_or("one of its folders is a file")?;
        let mut index = parent;
        while std::mem::replace(&mut self.folders[index].used, self.layer) < self.layer {
            index = self.folders[index].parent;
        }
        Ok(parent)
    }

    /// Links are followed as they would be in a chroot, so that none leads out.
    fn follow(&mut self, path: &[&[u8]], purpose: Purpose) -> Result<Option<usize>> {
        let mut here = ROOT;
        let mut links = 0;
        let mut path = path.iter();
        // What is left of links' targets, the next step last.
        let mut detour: Vec<Vec<u8>> = Vec::new();
        loop {
            let step = detour.pop();
            let Some(name) = step.as_deref().or_else(|| path.next().copied()) else {
                return Ok(Some(here));
            };
            self.lookups.spend(1)?;
            here = match (name, self.folders[here].children.get(name).copied()) {
                (b"" | b".", _) => here,
                (b"..", _) => self.folders[here].parent,
                (_, Some(Node::Folder(index))) => index,
                (_, Some(Node::Leaf { index, layer })) => match &self.leaves[index].target {
                    // The whiteout is for the folder that this link has replaced.
                    Some(_) if purpose == Purpose::Hide && layer == self.layer => return Ok(None),
                    Some(target) => {
                        links += 1;
                        require(links <= MAX_LINKS, || {
                            format!("its path has a loop, or more than {MAX_LINKS} links")
                        })?;
                        detour.extend(target.rsplit(|&byte| byte == b'/').map(Vec::from));
                        if target.starts_with(b"/") { ROOT } else { here }
                    }
                    None if purpose == Purpose::Add && layer < self.layer => {
                        self.make_folder(here, name)?
                    }
                    None => return Ok(None),
                },
                (_, None) if purpose == Purpose::Add => self.make_folder(here, name)?,
                (_, None) => return Ok(None),
            };
        }
    }

    fn make_folder(&mut self, parent: usize, name: &[u8]) -> Result<usize> {
        let depth = self.folders[parent].depth + 1;
        require(depth <= MAX_DEPTH, || format!("folders are at most {MAX_DEPTH} deep"))?;
        self.memory.spend(FOLDER_COST as u64)?;
        self.folders.push(Folder::implied(parent, depth, self.layer));
        let index = self.folders.len() - 1;
        self.insert(parent, name, Node::Folder(index)).map(|()| index)
    }

    fn insert(&mut self, parent: usize, name: &[u8], node: Node) -> Result<()> {
        require(name.len() <= MAX_NAME, || format!("a name takes at most {MAX_NAME} bytes"))?;
        self.memory.spend((NAME_COST + name.len()) as u64)?;
        self.folders[parent].children.insert(name.into(), node);
        Ok(())
    }
}

impl Folder {
    fn implied(parent: usize, depth: u16, oldest: u16) -> Self {
        let (attributes, children) = (Attributes::implied(), BTreeMap::new());
        Self { attributes, children, parent, depth, described: 0, used: 0, oldest }
    }
}
