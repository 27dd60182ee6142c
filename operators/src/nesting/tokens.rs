//! Measures SQL by its tokens, which takes no recursion.

use datafusion::error::Result;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

fn tokenize(sql: &str) -> Result<Vec<Token>> {
    Ok(Tokenizer::new(&GenericDialect, sql).tokenize().map_err(ParserError::from)?)
}

/// The names, keywords and operators. No tree that is made of the SQL is deeper than this.
pub(super) fn count_terms(sql: &str) -> Result<usize> {
    let terms = |token: &Token| match token {
        Token::Word(word) => {
            usize::from(![Keyword::NULL, Keyword::TRUE, Keyword::FALSE].contains(&word.keyword))
        }
        // `arrow_cast` parses its text as a type, such as `List(List(Int32))`.
        Token::SingleQuotedString(text) => text.matches('(').count().saturating_sub(1),
        Token::Whitespace(_) | Token::Number(..) => 0,
        Token::Comma | Token::LParen | Token::RParen | Token::RBracket => 0,
        // Text may also be quoted in other ways, such as `$$…$$` and `E'…'`.
        other => other.to_string().matches('(').count().max(1),
    };
    Ok(tokenize(sql)?.iter().map(terms).sum())
}

/// The most brackets, `CASE`s and `NOT`s that are open at once.
pub(super) fn count_levels(sql: &str) -> Result<usize> {
    let mut open: usize = 0;
    let mut nots = 0;
    let mut most = 0;
    for token in tokenize(sql)? {
        let keyword = if let Token::Word(word) = &token { Some(word.keyword) } else { None };
        match (token, keyword) {
            (Token::LParen | Token::LBracket, _) | (_, Some(Keyword::CASE)) => open += 1,
            (Token::RParen | Token::RBracket, _) | (_, Some(Keyword::END)) => {
                open = open.saturating_sub(1);
            }
            (_, Some(Keyword::NOT)) => nots += 1,
            (Token::Whitespace(_), _) => {}
            _ => nots = 0,
        }
        most = most.max(open + nots);
    }
    Ok(most)
}
