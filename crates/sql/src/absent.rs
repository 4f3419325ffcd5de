//! A build without the engine, in which no expression can exist.

use arrow_array::ArrayRef;
use arrow_schema::DataType;
use forebay_core::settings::SettingError;

use crate::{Context, Item, Reference};

pub enum Expression {}
pub enum Compiled {}

pub fn parse_item(text: &str) -> Result<Item, SettingError> {
    Ok(Item::Value { expression: Box::new(Expression::parse(text)?), alias: None })
}

impl Expression {
    pub fn parse(_: &str) -> Result<Self, SettingError> {
        Err(SettingError::new("this build of Forebay has no SQL")
            .help("build it with the feature `sql`"))
    }

    pub fn text(&self) -> &str {
        match *self {}
    }

    pub fn conjuncts(&self) -> Result<Vec<Self>, SettingError> {
        match *self {}
    }

    pub fn references(&self) -> &[Reference] {
        match *self {}
    }

    pub fn as_reference(&self) -> Option<&Reference> {
        match *self {}
    }

    pub fn is_cast(&self) -> bool {
        match *self {}
    }

    pub fn compile(&self, _: &[DataType], _: bool, _: &Context) -> Result<Compiled, String> {
        match *self {}
    }
}

impl Compiled {
    pub fn data_type(&self) -> &DataType {
        match *self {}
    }

    pub fn evaluate(&self, _: &[ArrayRef], _: usize) -> Result<ArrayRef, String> {
        match *self {}
    }
}
