//! Reads an expression, checks what can be checked without types, and finds its inputs.

use std::ops::ControlFlow;

use datafusion_sql::sqlparser::ast::{
    AccessExpr, BinaryOperator, CastKind, DataType, ExactNumberInfo, ExcludeSelectItem, Expr,
    Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Query, SelectItem, Spanned,
    Subscript, UnaryOperator, Value, VisitMut, VisitorMut, WildcardAdditionalOptions,
    visit_expressions_mut,
};
use datafusion_sql::sqlparser::dialect::GenericDialect;
use datafusion_sql::sqlparser::parser::{Parser, ParserError};
use datafusion_sql::sqlparser::tokenizer::Token;
use forebay_core::settings::{SettingError, nearest};

use super::catalog::FUNCTIONS;
use super::on_large_stack;
use crate::{Item, Reference, Step};

const MAX_BYTES: usize = 16 << 10;
const MAX_DEPTH: usize = 48;
const MAX_PADDED_LENGTH: i64 = 1000;
/// The parser gives no name this quote, so it marks an input. Its name is its place.
const INPUT_QUOTE: char = '[';

/// Functions that other dialects have, in this one's words.
const SYNONYMS: [(&str, &str); 13] = [
    ("if", "case when $1 then $2 else $3 end"),
    ("date", "cast($1 as date)"),
    ("year", "date_part('year', $1)"),
    ("month", "date_part('month', $1)"),
    ("day", "date_part('day', $1)"),
    ("hour", "date_part('hour', $1)"),
    ("minute", "date_part('minute', $1)"),
    ("epoch_ms", "to_timestamp_millis($1)"),
    ("strftime", "to_char($1, $2)"),
    ("len", "length($1)"),
    ("size", "cardinality($1)"),
    ("split", "string_to_array($1, $2)"),
    ("regexp_matches", "regexp_like($1, $2)"),
];

pub struct Expression {
    text: String,
    /// With each reference replaced by its input.
    pub(super) tree: Expr,
    references: Vec<Reference>,
}

fn parse_whole<T>(
    text: &str,
    read: impl FnOnce(&mut Parser<'_>) -> Result<T, ParserError>,
) -> Result<T, SettingError> {
    if text.len() > MAX_BYTES {
        return Err(SettingError::new(format!("the expression is over {MAX_BYTES} bytes long")));
    }
    let parsed = Parser::new(&GenericDialect).try_with_sql(text).and_then(|mut parser| {
        let value = read(&mut parser)?;
        parser.expect_token(&Token::EOF).map(|_| value)
    });
    parsed.map_err(|error| match error {
        ParserError::RecursionLimitExceeded => too_deep(),
        ParserError::ParserError(why) | ParserError::TokenizerError(why) => {
            let why = why.replace("Line: 1, Column:", "character").replace("EOF", "the end");
            SettingError::new(format!("this is not an SQL expression: {why}"))
                .help("write text in 'single quotes', and an unusual name in \"double quotes\"")
        }
    })
}

fn too_deep() -> SettingError {
    SettingError::new(format!("the expression is over {MAX_DEPTH} levels deep"))
        .help("write a long chain of `or` with `in (…)`")
}

pub fn parse_item(text: &str) -> Result<Item, SettingError> {
    on_large_stack(|| read_item(text)).map_err(SettingError::new)?
}

fn read_item(text: &str) -> Result<Item, SettingError> {
    let value = |tree, alias: Option<Ident>| {
        let expression = Box::new(Expression::new(text, tree)?);
        Ok(Item::Value { expression, alias: alias.map(|it| it.value) })
    };
    match parse_whole(text, |parser| parser.parse_select_item())? {
        SelectItem::UnnamedExpr(tree) => value(tree, None),
        SelectItem::ExprWithAlias { expr, alias } => value(expr, Some(alias)),
        SelectItem::Wildcard(WildcardAdditionalOptions {
            opt_except,
            opt_exclude,
            opt_ilike: None,
            opt_replace: None,
            opt_rename: None,
            opt_alias: None,
            ..
        }) => {
            let excepted = opt_except.into_iter();
            let excepted =
                excepted.flat_map(|it| [vec![it.first_element], it.additional_elements].concat());
            let excluded = match opt_exclude {
                Some(ExcludeSelectItem::Single(name)) => vec![name],
                Some(ExcludeSelectItem::Multiple(names)) => names,
                None => Vec::new(),
            };
            let excluded = excluded.iter().map(|name| match &name.0[..] {
                [only] => only.as_ident().map(|it| it.value.clone()).ok_or(()),
                _ => Err(()),
            });
            let except = excepted.map(|it| Ok(it.value)).chain(excluded).collect::<Result<_, ()>>();
            let nested = SettingError::new("only whole columns can be left out here");
            let except =
                except.map_err(|()| nested.help("give a nested field the `mask` \"drop\""))?;
            Ok(Item::All { except })
        }
        _ => Err(SettingError::new("this is no column")
            .help("write `EXPRESSION as NAME`, `*` or `* except (a, b)`")),
    }
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self, SettingError> {
        let read = || Self::new(text, parse_whole(text, |parser| parser.parse_expr())?);
        on_large_stack(read).map_err(SettingError::new)?
    }

    fn new(text: &str, mut tree: Expr) -> Result<Self, SettingError> {
        let mut inputs = Inputs::default();
        if let ControlFlow::Break(error) = tree.visit(&mut inputs) {
            return Err(error);
        }
        Ok(Self { text: text.trim().to_owned(), tree, references: inputs.references })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The conditions that `and` joins in it, or else itself.
    pub fn conjuncts(&self) -> Result<Vec<Self>, SettingError> {
        let split = || {
            let mut open = vec![parse_whole(&self.text, |parser| parser.parse_expr())?];
            let mut found = Vec::new();
            while let Some(tree) = open.pop() {
                match tree {
                    Expr::Nested(inner) => open.push(*inner),
                    Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                        open.extend([*right, *left]);
                    }
                    tree => found.push(Self::new(&tree.to_string(), tree)?),
                }
            }
            Ok(found)
        };
        on_large_stack(split).map_err(SettingError::new)?
    }

    /// Its inputs, each once.
    pub fn references(&self) -> &[Reference] {
        &self.references
    }

    /// The one input, if the expression is nothing else.
    pub fn as_reference(&self) -> Option<&Reference> {
        self.references.first().filter(|_| matches!(self.tree, Expr::Identifier(_)))
    }

    /// Whether it names its own type.
    pub fn is_cast(&self) -> bool {
        matches!(self.tree, Expr::Cast { .. })
    }
}

#[derive(Default)]
struct Inputs {
    references: Vec<Reference>,
    depth: usize,
}

impl VisitorMut for Inputs {
    type Break = SettingError;

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<SettingError> {
        ControlFlow::Break(SettingError::new("an expression cannot hold a query"))
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<SettingError> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return ControlFlow::Break(too_deep());
        }
        if let Err(error) = spell_out(expr) {
            return ControlFlow::Break(error);
        }
        if let Some(reference) = reference_of(expr) {
            if reference.steps.contains(&Step::Index(0)) {
                return ControlFlow::Break(
                    SettingError::new(format!("`{reference}` is always null"))
                        .help("the first item is `[1]`"),
                );
            }
            *expr = self.input(reference);
        } else if let Expr::CompoundFieldAccess { root, access_chain } = expr {
            if let Some(mut reference) = reference_of(root) {
                reference.steps.extend(access_chain.iter().map_while(step_of));
                access_chain.drain(..access_chain.iter().map_while(step_of).count());
                **root = self.input(reference);
            }
            // The name after a dot is no column.
            for access in access_chain {
                if let AccessExpr::Dot(Expr::Identifier(name)) = access {
                    let index = Expr::value(Value::SingleQuotedString(name.value.clone()));
                    *access = AccessExpr::Subscript(Subscript::Index { index });
                }
            }
        } else if let Expr::Function(function) = expr
            && let Err(error) = check_function(function)
        {
            return ControlFlow::Break(error);
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<SettingError> {
        self.depth -= 1;
        // `1.19` is a decimal, and `1e3` a double.
        if let Expr::Value(value) = expr
            && let Value::Number(digits, _) = &value.value
            && digits.contains(['e', 'E'])
        {
            let text = Box::new(Expr::value(Value::SingleQuotedString(digits.clone())));
            let data_type = DataType::Double(ExactNumberInfo::None);
            *expr = Expr::Cast { kind: CastKind::Cast, expr: text, data_type, format: None };
        }
        ControlFlow::Continue(())
    }
}

impl Inputs {
    fn input(&mut self, reference: Reference) -> Expr {
        let place = self.references.iter().position(|it| *it == reference).unwrap_or_else(|| {
            self.references.push(reference);
            self.references.len() - 1
        });
        Expr::Identifier(Ident::with_quote(INPUT_QUOTE, place.to_string()))
    }
}

fn reference_of(expr: &Expr) -> Option<Reference> {
    let column = |name: &str| Reference { column: name.to_owned(), steps: Vec::new() };
    match expr {
        Expr::Identifier(name) if name.quote_style != Some(INPUT_QUOTE) => {
            Some(column(&name.value))
        }
        Expr::CompoundIdentifier(names) => {
            let steps = names[1..].iter().map(|it| Step::Key(it.value.clone())).collect();
            Some(Reference { steps, ..column(&names[0].value) })
        }
        Expr::CompoundFieldAccess { root, access_chain } => {
            let mut reference = reference_of(root)?;
            reference.steps.extend(access_chain.iter().map(step_of).collect::<Option<Vec<_>>>()?);
            Some(reference)
        }
        // The parser takes a bare `user` for a function.
        Expr::Function(Function { name, args: FunctionArguments::None, .. }) => {
            let name = name.to_string();
            (!FUNCTIONS.contains_key(&name.to_lowercase())).then(|| column(&name))
        }
        _ => None,
    }
}

fn step_of(access: &AccessExpr) -> Option<Step> {
    match access {
        AccessExpr::Dot(Expr::Identifier(name)) => Some(Step::Key(name.value.clone())),
        AccessExpr::Subscript(Subscript::Index { index }) => match index {
            Expr::Value(it) if let Value::SingleQuotedString(key) = &it.value => {
                Some(Step::Key(key.clone()))
            }
            _ => integer_of(index).map(Step::Index),
        },
        _ => None,
    }
}

fn integer_of(expr: &Expr) -> Option<i64> {
    match expr {
        Expr::Value(it) if let Value::Number(digits, _) = &it.value => digits.parse().ok(),
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } if matches!(**expr, Expr::Value(_)) => {
            integer_of(expr).map(|it| -it)
        }
        _ => None,
    }
}

/// Replaces a call of a synonym.
fn spell_out(expr: &mut Expr) -> Result<(), SettingError> {
    let Expr::Function(Function { name, args: FunctionArguments::List(list), .. }) = expr else {
        return Ok(());
    };
    let name = name.to_string().to_lowercase();
    let Some((_, text)) = SYNONYMS.iter().find(|it| it.0 == name) else { return Ok(()) };
    let plain = |it: &FunctionArg| {
        if let FunctionArg::Unnamed(FunctionArgExpr::Expr(it)) = it {
            Some(it.clone())
        } else {
            None
        }
    };
    let count = text.matches('$').count();
    let arguments =
        list.args.iter().map(plain).collect::<Option<Vec<_>>>().filter(|it| it.len() == count);
    let mut arguments = arguments
        .ok_or_else(|| {
            SettingError::new(format!("write `{name}({})`", ["a", "b", "c"][..count].join(", ")))
        })?
        .into_iter();
    *expr = parse_whole(text, |parser| parser.parse_expr())?;
    _ = visit_expressions_mut(expr, |it| {
        if matches!(it, Expr::Value(value) if matches!(value.value, Value::Placeholder(_))) {
            *it = arguments.next().expect("they have been counted");
        }
        ControlFlow::<()>::Continue(())
    });
    Ok(())
}

fn check_function(function: &Function) -> Result<(), SettingError> {
    let (name, place) =
        (function.name.to_string().to_lowercase(), function.name.span().start.column);
    if !FUNCTIONS.contains_key(&name) {
        let help = match nearest(&name, FUNCTIONS.keys().map(String::as_str)) {
            _ if ["count", "sum", "avg", "min", "max"].contains(&name.as_str()) => {
                "an expression sees one row; a `window` aggregates".to_owned()
            }
            Some(near) => format!("did you mean `{near}`?"),
            None => "docs/shaping.md leads to a list of them".to_owned(),
        };
        return Err(
            SettingError::new(format!("unknown function `{name}` at character {place}")).help(help)
        );
    }
    if let ("lpad" | "rpad", FunctionArguments::List(list)) = (name.as_str(), &function.args)
        && !matches!(list.args.get(1), Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(length)))
            if integer_of(length).is_some_and(|it| it <= MAX_PADDED_LENGTH))
    {
        return Err(SettingError::new(format!(
            "the length of `{name}` at character {place} must be a number up to {MAX_PADDED_LENGTH}"
        )));
    }
    Ok(())
}
