//! Arithmetic on CPUs, memory and disk.

use std::fmt;
use std::ops::{AddAssign, SubAssign};

use crate::types::{Resources, Spec};

impl Spec {
    /// What tells one VM from another, wherever it is placed.
    pub fn machine(&self) -> Self {
        Self {
            template: self.template.clone(),
            template_digest: self.template_digest.clone(),
            labels: Vec::new(),
            egress: None,
            agent: String::new(),
            ..*self
        }
    }

    /// Whether running it again could repeat something that it did outside its VM.
    pub fn forbids_repeating(&self) -> bool {
        self.egress.as_ref().is_some_and(|egress| !egress.repeatable)
    }

    pub fn is_same_machine(&self, other: &Self) -> bool {
        (self.resources(), self.profile, self.image())
            == (other.resources(), other.profile, other.image())
    }

    /// Its template's digest, or the name of one that workers build for themselves.
    pub fn image(&self) -> &str {
        if self.template_digest.is_empty() { &self.template } else { &self.template_digest }
    }

    pub fn resources(&self) -> Resources {
        Resources { cpus: self.cpus, memory_mib: self.memory_mib, disk_mib: self.disk_mib }
    }
}

impl Resources {
    pub fn fits_in(self, room: Self) -> bool {
        self.cpus <= room.cpus
            && self.memory_mib <= room.memory_mib
            && self.disk_mib <= room.disk_mib
    }

    /// What is left once `used` is taken out.
    pub fn less(mut self, used: Self) -> Self {
        self -= used;
        self
    }
}

impl AddAssign for Resources {
    fn add_assign(&mut self, other: Self) {
        self.cpus = self.cpus.saturating_add(other.cpus);
        self.memory_mib = self.memory_mib.saturating_add(other.memory_mib);
        self.disk_mib = self.disk_mib.saturating_add(other.disk_mib);
    }
}

impl SubAssign for Resources {
    fn sub_assign(&mut self, other: Self) {
        self.cpus = self.cpus.saturating_sub(other.cpus);
        self.memory_mib = self.memory_mib.saturating_sub(other.memory_mib);
        self.disk_mib = self.disk_mib.saturating_sub(other.disk_mib);
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cpus, memory_mib, disk_mib } = self;
        let plural = if *cpus == 1 { "" } else { "s" };
        write!(out, "{cpus} CPU{plural}, {memory_mib} MiB of memory and {disk_mib} MiB of disk")
    }
}
