//! Gives British words their American spelling, by rules.
//!
//! Whisper's normalizer looks words up in a table. The rules give what that has, and also reach
//! the words of the same families that it lacks.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::LazyLock;

/// Where a word ends with one of `stems`, `british` and one of `endings`, it gets `american` instead.
///
/// The lists are parted by spaces. `^` is the start of the word, `$` no ending, and `*` anything.
struct Rule {
    stems: &'static str,
    british: &'static str,
    american: &'static str,
    endings: &'static str,
}

const fn rule(
    stems: &'static str,
    british: &'static str,
    american: &'static str,
    endings: &'static str,
) -> Rule {
    Rule { stems, british, american, endings }
}

const OUR_STEMS: &str = "arb ard arm avi cand clam clang col demean enam endeav fav ferv flav hon \
    hum lab neighb od parl ranc rig rum sav splend succ tum val vap vig";
const RE_STEMS: &str = "calib cent fib goit lit louv lust meag met mit neuv oit pet sab scept \
    sepulch somb spect theat";
/// These double their last l before a vowel, though their last syllable is not stressed.
const L_STEMS: &str = "abe ibe ^cance arce ode udge ame anne unne ane orke uarre uirre ewe owe ase \
    asse ise unse rue due fue ave eve ive ove arve dia itia tria equa peda igna iva pira rsha \
    evi avi enci unci peri caro gambo umme ramme";
const L_ENDINGS: &str = "ed er ers est ing ingly ist ists or ors ous ously";
const VERB_ENDINGS: &str = "$ s ed ing";

const RULES: &[Rule] = &[
    // Greek and Latin vowels.
    rule("^ an", "aesth", "esth", "*"),
    rule("an euk ox", "aem", "em", "ia ic"),
    rule("^h", "aem", "em", "*"),
    rule("p", "aed", "ed", "*"),
    rule("^pal ^gyn ^chim ^medi ^prim vill", "ae", "e", "*"),
    rule("^c ^f ^pr", "ae", "e", "cal ces sarean sareans sidium sidiums"),
    rule("^arch", "aeolog", "eolog", "y ist ists ically"),
    rule("^", "ae", "e", "on ons tiology"),
    rule("rrh ^f ^hom cop", "oe", "e", "a al ia ias tal tid tus tuses opath opaths opathic opathy"),
    rule("^", "oes", "es", "ophagus ophaguses trogen"),
    rule("man", "oeuv", "euv", "*"),
    // The large families.
    rule(OUR_STEMS, "our", "or", "*"),
    rule(RE_STEMS, "re", "er", "$ s fold folds glass goer goers piece pieces"),
    rule("cent louv neuv oit", "r", "er", "ed ing ings able ability"),
    rule(L_STEMS, "ll", "l", L_ENDINGS),
    rule("^woo", "ll", "l", "en ens ies y"),
    rule("tranqui", "lli", "li", "*"),
    rule("^appa ^disti ^enro ^enthra ^fulfi ^insta ^insti", "l", "ll", "$ s ment ments"),
    rule("al", "ys", "yz", "e ed er ers es ing"),
    rule("anal catal dial epil monol prol", "ogue", "og", "$ s"),
    rule("catal", "ogu", "og", "ed ing"),
    rule("^def ^off ^lic ^pret", "enc", "ens", "e ed es eless ing"),
    rule("*", "gramme", "gram", "$ s"),
    rule("^conne ^infle", "x", "ct", "ion ions"),
    rule("^bia ^bu ibu", "ss", "s", "ed es ing"),
    rule("^ag ^bing ^glu ^judg ^lik", "e", "", "able ing ment"),
    rule("^epaul ^omel", "ette", "et", "$ s"),
    // Roots that are spelled otherwise in all their words.
    rule("*", "mould", "mold", "*"),
    rule("^", "moult", "molt", VERB_ENDINGS),
    rule("^", "moustach", "mustach", "*"),
    rule("*", "plough", "plow", "*"),
    rule("^", "draught", "draft", "*"),
    rule("^", "gaol", "jail", "*"),
    rule("^", "sulph", "sulf", "*"),
    rule("^", "sceptic", "skeptic", "*"),
    rule("^", "cheque", "check", "$ s book books"),
    rule("^", "grey", "gray", "$ s ed ing ish ness"),
    rule("^", "cos", "coz", "y ier ies iest ily iness"),
    rule("^", "baulk", "balk", VERB_ENDINGS),
    rule("^", "syphon", "siphon", VERB_ENDINGS),
    rule("^", "behov", "behoov", "e ed es"),
    rule("^", "practis", "practic", "e ed es ing"),
    rule("^", "gag", "gaug", "e ed es ing"),
    rule("^", "fillet", "filet", VERB_ENDINGS),
    rule("^", "worshipp", "worship", "ed er ing"),
    rule("^", "bevv", "bev", "y ies"),
    rule("^ video", "disc", "disk", "$ s"),
    rule("^yog", "hourt", "urt", "$ s"),
    rule("^yog", "hurt", "urt", "$ s"),
];

/// Words that follow no rule. Each may take an `s`. The last few are respelled the other way, as in
/// Whisper's table.
const SINGLES: &str = "accoutrement:accouterment aeroplane:airplane almanack:almanac \
    aluminium:aluminum artefact:artifact axe:ax bannister:banister calliper:caliper \
    callisthenic:calisthenic chequered:checkered chilli:chili clarinettist:clarinetist cypher:cipher flautist:flutist \
    gasses:gases gipsies:gypsies groyne:groin gryphon:griffin jewellery:jewelry misspelt:misspelled philtre:filter \
    phoney:phony pouffe:pouf pyjama:pajama pzazz:pizzazz sheikh:sheik storeys:stories storey:story \
    tonne:ton tyre:tire waggon:wagon \
    archeological:archaeological battleax:battleaxe cancelation:cancellation \
    crenelated:crenellated glamor:glamour mhm:hmm mm:hmm mmm:hmm travelog:travelogue";

const ISE_ENDINGS: &str = "e ed er ers es ing ingly able ably ance ation ations ational ement";
/// Before `-ise`, these make words that no one spells with a z, or plurals of words in `-is`.
const NOT_IZE: &str = "a e u w co lo po quo rto so pr gr nr ev dv rv ov lv ell ill ull yll \
    arad ^cer chand chast ^chem circumc ^conc ^dem ^den ert esp ^exc exerc franch ^inc ^mort \
    prec prem prom reat surm ^val ^phar ^coch \
    ^adon bosc clitor derm ^fin glott ^mant ^clemat nnab ^pen ropol alopol ysal";

pub(super) fn american(word: &str) -> Cow<'_, str> {
    // A word that a symbol touches is not in Whisper's table.
    if !word.bytes().all(|letter| letter.is_ascii_lowercase()) {
        return word.into();
    }
    if let Some(single) = respell_single(word) {
        return single.into();
    }
    let mut word = Cow::from(word);
    for rule in RULES {
        if let Some(respelled) = rule.apply(&word) {
            word = respelled.into();
        }
    }
    respell_ise(&word).map_or(word, Cow::from)
}

impl Rule {
    fn apply(&self, word: &str) -> Option<String> {
        if !word.contains(self.british) {
            return None;
        }
        word.match_indices(self.british).find_map(|(place, british)| {
            let stem = &word[..place];
            let ending = &word[place + british.len()..];
            (has_stem(stem, self.stems) && has_ending(ending, self.endings))
                .then(|| format!("{stem}{}{ending}", self.american))
        })
    }
}

fn has_stem(start: &str, stems: &str) -> bool {
    stems.split(' ').any(|stem| match stem.strip_prefix('^') {
        Some(whole) => start == whole,
        None => stem == "*" || start.ends_with(stem),
    })
}

fn has_ending(end: &str, endings: &str) -> bool {
    endings == "*" || endings.split(' ').any(|ending| end == ending.trim_start_matches('$'))
}

fn respell_single(word: &str) -> Option<String> {
    static PAIRS: LazyLock<HashMap<&str, &str>> =
        LazyLock::new(|| SINGLES.split(' ').filter_map(|pair| pair.split_once(':')).collect());
    // The plural of "ax" is no different.
    let singular = word.strip_suffix('s').filter(|&singular| singular != "axe");
    let plural = || Some(format!("{}s", PAIRS.get(singular?)?));
    PAIRS.get(word).map(|&american| american.into()).or_else(plural)
}

/// New verbs in `-ise` are made all the time, so it is the exceptions that are listed.
fn respell_ise(word: &str) -> Option<String> {
    let (stem, ending) = word.rsplit_once("is")?;
    let is_verb = stem.len() >= 3 && !has_stem(stem, NOT_IZE) && has_ending(ending, ISE_ENDINGS);
    is_verb.then(|| format!("{stem}iz{ending}"))
}
