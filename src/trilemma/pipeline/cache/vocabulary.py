"""The English words that the matcher's rules know by name. All are in lower case."""


def _groups(text: str) -> list[list[str]]:
    return [group.split() for group in text.split(",")]


def _by_first(text: str) -> dict[str, str]:
    return {word: group[0] for group in _groups(text) for word in group}


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Common in English and rare in other languages.
ENGLISH = _words("the what how why which who where when does should would could you your with can and this that there")
ENGLISH |= _words("from about it have are did any some really explain describe")

GRAMMAR = _words("""
    a an the is are am was were be been being do does did doing done have has had having can could may might must shall
    should will would i me my mine myself we us our ourselves you your yours yourself it its itself they them their
    this that these those there what which who whom whose when where why how and or vs but so if as then also some any
    someone somebody anyone anybody something anything of in on at to into onto from for by with about than between
    within upon regarding 's
""")
FILLER = _words("really actually exactly just very ever even basically kindly truly possibly quite simply still such")
PREPOSITIONS = _by_first("of, in on at within upon, to into onto, from, for, by, with, about regarding, than, as")
ARTICLES = _words("a an the my our your their its some any this that these those")
EITHER_WAY = _words("and or vs")
NEGATIONS = _words("not no never without none nothing nobody nowhere neither nor non except excluding unless hardly")
NEGATIONS |= _words("barely rarely seldom scarcely instead lack lacks lacking unable fail fails failed avoid avoiding")
NEGATING_PREFIXES = ("un", "non", "in", "im", "il", "ir", "dis", "de", "anti", "mis", "a", "ab", "counter")
# After one of these the question is about a text, so that its smallest words count.
ABOUT_WORDING = _words("""
    translate translation say spell spelling rewrite rephrase paraphrase proofread grammar grammatical grammatically
    sentence phrase rhyme rhymes repeat reverse
""")

QUESTION_WORDS = _by_first("what which, who whom, whose, when, where, why, how")
MODALS = _by_first("should shall, must, is are am was were, do does did can could may has have had will would might")
PRESENT = _words("is are am do does")
PAST = _words("was were did had won lost wrote made built took gave got bought sold became began found said paid")
PERSONS = _by_first("i me my mine myself we us our ourselves, you your yours yourself, they them their")

NUMBERS = {
    word: value
    for words, values in (
        ("zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen", range(16)),
        ("sixteen seventeen eighteen nineteen", range(16, 20)),
        ("twenty thirty forty fifty sixty seventy eighty ninety", range(20, 100, 10)),
    )
    for word, value in zip(words.split(), values, strict=True)
}

# Each of these must stand in both questions or in neither: amounts, units, dates and operations.
EXACT = _by_first("""
    hundred hundreds, thousand thousands, million millions, billion billions, trillion trillions, lakh lakhs lac lacs,
    crore crores, dozen dozens, half halves, quarter quarters, twice double, thrice triple, once, 1st first, 2nd,
    3rd third, 4th fourth, 5th fifth, 6th sixth, 7th seventh, 8th eighth, 9th ninth, 10th tenth, 11th eleventh,
    12th twelfth, 20th twentieth, last, next, previous, ago, only,
    % percent, $ dollar dollars usd, € euro euros eur, £ gbp, pound pounds lb lbs, ₹ rupee rupees rs inr, ¥ yen jpy,
    cent cents, mm millimeter millimeters millimetre millimetres, cm centimeter centimeters centimetre centimetres,
    meter meters metre metres, km kms kilometer kilometers kilometre kilometres, inch inches, ft foot feet, yard yards,
    mile miles, mg milligram milligrams, mcg microgram micrograms, gram grams, kg kgs kilo kilos kilogram kilograms,
    oz ounce ounces, ton tons, tonne tonnes, ml milliliter milliliters millilitre millilitres,
    liter liters litre litres, gallon gallons, pint pints, quart quarts, tsp teaspoon teaspoons,
    tbsp tablespoon tablespoons, celsius centigrade, fahrenheit, kelvin, byte bytes, kb kilobyte kilobytes,
    mb megabyte megabytes, gb gigabyte gigabytes, tb terabyte terabytes, kbps, mbps, gbps, mph, kph kmh, hz, khz, mhz,
    ghz, watt watts, kw, kwh, volt volts, amp amps, millisecond milliseconds, second seconds secs, minute minutes mins,
    hour hours hr hrs, day days, week weeks, month months, year years yr yrs, decade decades, century centuries,
    hourly, daily, weekly, monthly, quarterly, yearly annual annually, today, tomorrow, yesterday, tonight, morning,
    afternoon, evening, night nights, noon, midnight, a.m., p.m. pm, bc bce, weekend weekends, weekday weekdays,
    monday mondays, tuesday tuesdays, wednesday wednesdays, thursday thursdays, friday fridays, saturday saturdays,
    sunday sundays, january jan, february feb, march, april apr, May, june jun, july jul, august aug,
    september sep sept, october oct, november nov, december dec, summer, winter, autumn,
    + plus, - minus, multiplied multiply, divided divide, subtract subtracted, squared, cubed, modulo, factorial,
    ii, iii, iv, vi, vii, viii, ix, xi, xii, xiii, xiv, xv, xvi
""")

# Forms of one word, and words that a question can exchange in nearly any context.
SAME = _by_first("""
    buy bought purchase, sell sold, make made, get got gotten obtain, go went gone, take took taken, give gave given,
    write wrote written, begin began begun start, win won, lose lost, find found, choose chose chosen, build built,
    know knew known, think thought, see saw seen, eat ate eaten, pay paid, send sent, speak spoke spoken, become became,
    learn learnt, teach taught, feel felt, die died dying, child children kid, man men guy, woman women,
    people person, life lives, tooth teeth, big large, bigger larger, biggest largest, quick fast, quickest fastest,
    quicker faster, improve enhance, movie movies film, photo picture photograph pic, app application, website site,
    mobile smartphone cellphone phone, math maths mathematics, fix repair, delete remove, difference differ different,
    mean meaning, define definition, prepare preparation, favorite favourite, color colour, center centre,
    usa america, way method, opinion view, happen occur, need require, stop quit, create creation, invent invention,
    advantage benefit pro, disadvantage drawback con, hard difficult, car automobile, allow permit, reply respond,
    recommend suggest recommendation suggestion, while whilst, among amongst, toward towards
""")

# General words, which a rewording often adds or leaves out. None is a name, and none narrows a subject much.
LIGHT = _words("""
    get make become go come take give find know tell use try want need feel think consider happen work like mean
    good best great most top well better main major basic real actual exact proper properly effective efficient easy
    simple possible available common general overall own personal whole entire particular specific certain various
    different way thing stuff kind type sort example list tip idea advice step reason fact people skill ability
    easily few true one lot all many much now already yet else other able please help explain describe
    recommend start learn
    world life time opinion thought experience behind regard according option purpose process name call exist
""")
# Words that say the same in some questions. Whether they do in this one is for the embedder to say.
NEAR = _groups("""
    good best great greatest top better favorite nice finest ideal, get find obtain acquire gain earn receive,
    make create build develop produce generate prepare, make earn, improve increase boost develop strengthen,
    reduce decrease lower cut lessen minimize lose, stop overcome prevent end,
    stop control, eliminate stop overcome delete cure, deal handle cope manage,
    know tell determine identify check find detect, calculate compute determine find measure, learn study,
    speak talk, think opinion feel thought believe, fix solve resolve troubleshoot, problem issue trouble,
    change modify alter edit update switch, reset recover restore retrieve regain, forgot forget forgotten lose,
    delete erase, convert turn transform, see view watch check, choose pick select, contact reach, cost price,
    effect impact affect consequence implication influence result, cause reason, purpose aim goal point,
    important importance significant significance, mean define, job career work, company business firm, trip vacation,
    place spot destination location, tip advice trick suggestion, way technique strategy approach procedure,
    kind type sort, woman girl female lady, man boy male, internet online, code program programming, begin beginner,
    necessary need, big huge, fast quickly, easy simple, easiest simplest, smart intelligent clever,
    weird strange, weirdest strangest, scary creepy, scariest creepiest, popular famous, true real, happy happiness,
    die death, exist existence, succeed success successful, compare comparison difference, live stay, ill sick,
    help assist, close shut, answer reply, explain explanation describe, join enter, money cash
""")

# The sides of each group exclude each other. A slash joins words of one side.
OPPOSITES = _groups("""
    enable/activate disable/deactivate, on off, up down, in/inside out/outside, before after/since, above/over
    below/under, more/greater less/fewer, most/maximum/max least/fewest/minimum/min, good/best/better bad/worst/worse,
    increase/raise/rise/gain/grow/boost decrease/reduce/lower/fall/lose/shrink/drop, high/higher/highest
    low/lower/lowest, big/bigger/biggest small/smaller/smallest, long/longer/longest/tall/taller/tallest
    short/shorter/shortest, quick/quicker/quickest slow/slower/slowest, old/older/oldest
    new/newer/newest/young/younger/youngest, early/earlier/earliest late/later/latest, hot/hottest/warm/heat
    cold/coldest/cool, easy/easier/easiest hard/harder/hardest, cheap/cheaper/cheapest expensive, rich/richest
    poor/poorest, strong/strongest weak/weakest, near/nearest/closest far/farthest, begin/resume stop/end/finish/pause,
    open close/shut, add/create/insert delete, buy sell rent, win lose, love/like hate, allow/accept/approve/grant
    deny/block/reject/forbid/ban/revoke, show hide, send receive, push pull, read write, lend borrow, deposit withdraw,
    import export, upload download, upgrade downgrade, login logout, encrypt decrypt, encode decode, include exclude,
    input output, ascending descending, internal external, public private, true/right/correct false/wrong/left,
    positive negative, advantage disadvantage, safe dangerous/harmful, cause prevent/cure, support/for oppose/against,
    arrive/arrival depart/departure/leave, birth/born die/death, north/northern south/southern east/eastern
    west/western, man/male/boy/he/him/his woman/female/girl/she/her, husband/boyfriend wife/girlfriend, father/dad
    mother/mom, son daughter, brother sister, child adult, all/every/always some/sometimes, and or, odd even,
    difference same/similar/similarity, top bottom, front back, success failure, profit loss, friend enemy,
    in up
""")
