"""Multilingual header tokens, and the rules that map tokens to column roles.

Words are lower case and unaccented. Compounds such as Ladebeginn or starttidspunkt are split into
the listed words, so only their components need entries.
"""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

from chargefed.tables.table import strip_accents

_WORDS = {
    "start": "start started starts starting begin beginn began begun begins anfang debut demarrage "
    "inicio inicial inizio iniziale initial from von van fra fran desde dal alku aloitus alkoi "
    "poczatek rozpoczecia rozpoczecie zacatek zahajeni startet startad gestart gestartet aanvang "
    "paborjad beginning od",
    "arrive": "connect connected connection plugin plugged arrival arrive arrived ankunft "
    "eingesteckt verbunden verbindung aansluit connexion branchement arrivee conexion connessione "
    "tilkoblet tilkobling ansluten anslutning checkin entry",
    "created": "created creation erstellt",
    "end": "end ended ends ending stop stopped stopp stoppet finish finished ende beendet eind "
    "einde gestopt fin final finale fine fim termino termine arret to bis tot til till hasta slut "
    "slutt sluttet avsluttet avslutad afsluttet loppu lopetus paattymis koniec zakonczenia "
    "zakonczenie konec ukonceni until completed",
    "depart": "disconnect disconnected disconnection plugout unplug unplugged departure abfahrt "
    "ausgesteckt getrennt deconnexion debranchement desconexion frakoblet checkout exit",
    "done": "done fully full",
    "time": "time date datetime timestamp stamp ts dt at on datum zeit zeitpunkt uhrzeit "
    "zeitstempel tijd tijdstip heure horodatage horodate horaire fecha hora horario data ora "
    "orario dato tid tidspunkt tidpunkt klokkeslett klokken aika paiva paivamaara pvm czas godzina "
    "cas temps tiempo tempo day",
    "interval": "interval intervall period periode periodo slot mtu zeitraum",
    "zone": "zone timezone tz zeitzone tijdzone fuseau tidssone tidszon offset",
    "duration": "duration dauer duur duree duracion durata duracao varighet varighed varaktighet "
    "kesto trwania doba length elapsed spent dwell stay",
    "idle": "idle inactivity inactivite inactive parking standzeit leerlauf inactividad",
    "charge": "charge charging charged lade laden ladung geladen geladene laad opladen recharge "
    "carga recarga ricarica carregamento ladd laddning laddad lading ladet opladning ladning "
    "lataus ladattu ladowania nabijeni active activa ativa attiva wirk",
    "energy": "energy energie energia energi delivered dispensed supplied volume volumen menge "
    "erogata entregada delivree geleverd strommenge electricity electric elec elektriciteit "
    "electricite electricidad eletricidade elettricita strom sahko",
    "import": "import imported consum consumption consumed consommation consommee consumo "
    "consumida verbrauch verbruik forbruk forbrug forbrukning kulutus zuzycie spotreba usage used "
    "offtake afname levering bezug soutirage soutiree prelevement prelievo prelevata pobor pobrana "
    "odber",
    "grid": "grid net netz netto",
    "transfer": "transfer transferred flow",
    "received": "received receipt logged inserted ingested server empfangen ontvangen recu",
    "multiplier": "multiplier",
    "power": "power leistung vermogen puissance potencia potenza effekt teho moc load demand last",
    "meter": "meter register reading cumulative counter zahler zaehler stand compteur index "
    "contador contatore lectura lettura maler maaler matar matare stallning mittari lukema licznik "
    "lifetime",
    "value": "value values wert waarde valeur valor valore verdi varde vaerdi arvo wartosc sampled "
    "quantity qty bid position traded messwert",
    "site": "site location standort locatie lieu emplacement ubicacion emplazamiento sitio sito "
    "luogo sede lokasjon lokation anlegg anlaggning plats sted sijainti kohde lokalizacja garage "
    "installation depot facility hub venue park place pool lot",
    "address": "address adresse adres adress direccion indirizzo morada osoite street strasse",
    "station": "station stasjon estacion stazione estacao asema stacja stanice",
    "charger": "charger chargepoint chargebox cp cpid evse point punkt punt punto box wallbox "
    "saule saeule paal borne pdc cargador colonnina lader laddare stolpe laturi ladowarka device "
    "serial loadpoint channel",
    "connector": "connector connecteur conector connettore port socket outlet plug stecker "
    "anschluss prise uttak uttag kontakt",
    "session": "session transaction transactie transaktion event vorgang sessie sesion "
    "sessione sessao transaccion transazione okt cdr sdr tapahtuma sesji",
    "sessions": "sessions transactions events vorgange sessies",
    "id": "id uid uuid pk nr no number num nummer numero identifier identifiant code ref reference",
    "name": "name naam nom nombre nome navn namn nimi nazwa nazev label bezeichnung title",
    "unit": "unit einheit eenheid unite unidad enhet uom unita unidade enhed yksikko jednostka",
    "kwh": "kwh kwhs",
    "wh": "wh",
    "mwh": "mwh",
    "kw": "kw",
    "mw": "mw",
    "w": "w watt watts",
    "h": "h hr hrs hour hours std stunde stunden uur uren heures horas ore timer timmar",
    "min": "min mins minute minutes minuten minutos minuti minutter minuter",
    "s": "s sec secs second seconds sek sekunden seconden secondes segundos secondi sekunder",
    "ms": "ms millis milliseconds",
    "utc": "utc gmt z",
    "plain": "total totale totaal totalt gesamt sum the of de du des d la le l del di da do der in "
    "el ev car cable vehicle local lokal hh mm ss yyyy dd iso epoch unix is per mean average avg "
    "parent cet cest measure 1",
    # A header with any of the following words matches no role.
    "other": "price prices fee fees tariff revenue vat tax currency preis betrag tarif prijs prix "
    "montant precio importe prezzo pris hinta cena rate soc battery batterie percent max maximum "
    "minimum peak limit capacity rated nominal requested needed estimated expected forecast "
    "savings saved ghg co2 gasoline type typ category context "
    "status state reason model postal postcode zip plz city country latitude longitude lat lon lng "
    "updated modified reservation invoice billing billed temp current "
    "odometer mileage km miles count weekday weekdays month year week by mac ip format standard",
    "export": "export exported exports discharged returned terug injection injected injectie "
    "injecao injetada inyeccion iniezione einspeisung einspeise eingespeist feedin generation "
    "generated generacion production produced produktion productie produzione producao produccion "
    "produksjon erzeugung opwek surplus uberschuss excedente excedentes vertido vertida immessa "
    "immissione innmating inmatning tuotanto oddana oddanie dodavka",
    "solar": "solar pv photovoltaic photovoltaik zonnepanelen",
    "commodity": "gas gaz erdgas aardgas kaasu water wasser eau agua acqua heat warme fernwarme "
    "warmte fjernvarme fjarrvarme kaukolampo therm therms ccf gj reactive reactief reactiva "
    "reativa reattiva reaktiv blind bierna apparent apparente schein inductive capacitive "
    "indutiva capacitiva induktiv kapazitiv kvar kvarh varh mvarh kva kvah",
    "quantity": "temperature temperatur temperatuur temperatura lampotila teplota celsius "
    "fahrenheit humidity voltage volt volts spannung spanning tension tensione ampere amps "
    "frequency frequenz hz cost costs kosten cout coste costo kostnad eur usd gbp nok dkk chf "
    "dollars",
    "card": "card rfid tag token contract email emaid auth authorization authorisation karte pas "
    "badge tarjeta tessera cartao kort brikke vin plate kennzeichen kenteken",
    # These rule out every role but the energy, as in "Customer usage".
    "person": "user driver customer owner member account employee nutzer benutzer kunde fahrer "
    "gebruiker klant utilisateur client usuario cliente utente bruker anvandare kayttaja",
    # Unknown words that occur in compounds with the above.
    "?": "buiten binnen aussen innen ute outdoor ulko eigen",
}
_TOKEN_BY_WORD = {word: meaning for meaning, words in _WORDS.items() for word in words.split()}
OTHER_QUANTITY_TOKENS = frozenset({"export", "solar", "commodity", "quantity"})
AMOUNT_TOKENS = frozenset({"energy", "power", "kwh", "wh", "mwh", "kw", "mw"})
LOCATION_TOKENS = frozenset({"site", "station", "address"})
_IMPLIED_TOKENS = {"import": "energy"} | dict.fromkeys([*OTHER_QUANTITY_TOKENS, "card"], "other")
_PHRASES = {
    r"kilo ?watt[ -]?(hours?|stunden?)|\bk wh|\bk w h\b|\bkw h\b": " kwh ",
    r"watt[ -]?hours?": " wh ",
    r"\bcdr location\b": "location",
    r"\dk ?w\b": " rapid ",  # in "Depot 50kW", kW is a rating, not the column's unit
    r"\bm wh\b": "mwh",
    r"\bk w\b": "kw",
    r"\bk ?v ?a ?r? ?h?\b|\bm ?3\b": " reactive ",
    r"° ?[cf]\b|[(\[]v[)\]]|(?<=\d) ?[(\[]a[)\]]|power factor|\bcos ?phi": " voltage ",
    r"^he$": "hour ending",
    r"plug(ged)? in\b": "plugin",
    r"plug(ged)? out\b": "plugout",
    r"\b(car|charging|lade) park(ing)?\b": "park",
    r"\bpoint de (re)?charge\b": "pdc",
    r"\bper kwh\b|/ ?[km]wh|%|[€$£]": " rate ",
    r"\b(feed|fed)[ -]?in\b|\bto grid\b|\bret\b": " export ",
    r"\bas(?= +kwh)|\b[ap]-(?![\w ]*\w)|\b[ap]-(?= )": " export ",
    r"\bfrom grid\b|\bae(?= +kwh)|\b[ap]\+": " import ",
    # OBIS codes: the quantity, its form (8 is a register), and the tariff (0 is the total).
    r"(\b1-\d+:)?\b[3-8]\.(5|7|8|29)\.\d\b": " reactive ",
    r"(\b1-\d+:)?\b2\.(5|7|8|29)\.\d\b": " export ",
    r"(\b1-\d+:)?\b1\.8\.([1-9])\b": r" import register t\2 ",
    r"(\b1-\d+:)?\b1\.8\.0\b": " import register ",
    r"(\b1-\d+:)?\b1\.(5|7|29)\.0\b": " import ",
    r"\b(mess|markt)lokation\w*": " metering id ",
}
# Headers of the numbers of meters and supply points.
METER_NUMBER = re.compile(
    r"\b(ean|mpan|mprn|nmi|cups|cpe|prm|pdl|pod|malo|melo|esiid|gsrn|metering|meter|zahler\w*|"
    r"compteur|contador|contatore|maler\w*|serial)\b"
)
# Terms for the components of one meter, matched against the result of `split_words`.
_COMPONENTS = {
    "phase": re.compile(
        r"\b(l [123]( n)?|(phase|fase|faza|vaihe|ph) [123abc])\b|^[abc](?= .*(act|energy|power))"
    ),
    "tariff": re.compile(
        r"\b((tariff?|tarief|tarifa|rate|register|telwerk|fascia|[tfp]) [1-6]|"
        r"((super )?off|on|mid) ?peak|peak|shoulder|day|night|low|high|normal|"
        r"(normaal|laag|hoog|dal|piek|dag|nacht|tag|hoch|nieder)(tarief|tarif)?|[hn]t|h[pc]|"
        r"jour|nuit|heures (pleines|creuses)|"
        r"ponta|cheias|(super )?vazio|punta|llano|valle|natt|yo)\b"
    ),
}
_TOTAL_LABEL = re.compile(
    r"((grand|site|all) )?(totals?|totale|totaal|totalt|sum|summe|somme|gesamt\w*|all|yhteensa|"
    r"main meter|hauptzahler|hoofdmeter)( (sites|chargers|phases|energy|power|[km]?wh?))*"
)

# Names of European bidding zones: NL, DE-LU, NO1, IT_NORD.
BIDDING_ZONE = re.compile(
    r"(BZN\W)?(AT|BE|BG|CH|CZ|DE|DK|EE|ES|FI|FR|GB|GR|HR|HU|IE|IT|LT|LU|LV|NL|NO|PL|PT|RO|RS|"
    r"SE|SI|SK)([-_ ]?[1-5]|[-_](LU|AT[-_]LU|SEM|C?NORD?|C?SUD))?"
)

ENERGY_UNITS = {"kwh": 1.0, "wh": 0.001, "mwh": 1000.0}
POWER_UNITS = {"kw": 1.0, "w": 0.001, "mw": 1000.0}
UNITS = ENERGY_UNITS | POWER_UNITS
TIME_UNITS = {"h": 3600.0, "min": 60.0, "s": 1.0, "ms": 0.001}


@lru_cache(maxsize=20_000)
def tokenize_header(header: str) -> frozenset[str]:
    """Return the canonical tokens of `header`. "?" represents any unknown word."""
    tokens = set()
    for word in split_words(header).split():
        tokens |= _split_compound(word) or {"?"}
    tokens |= {_IMPLIED_TOKENS[token] for token in tokens & _IMPLIED_TOKENS.keys()}
    return frozenset(tokens - {"plain"})


@lru_cache(maxsize=20_000)
def split_words(header: str) -> str:
    """Return the lower-case, unaccented words and numbers of `header`, separated by spaces."""
    text = strip_accents(header[:200])
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})|_", " ", text).casefold()
    text = text.translate(str.maketrans({"ø": "o", "æ": "ae", "ł": "l"}))
    for phrase, word in _PHRASES.items():
        text = re.sub(phrase, word, text)
    return " ".join(re.findall(r"co2|[^\W\d]+|\d+", text))


def split_component(header: str) -> tuple[str, str | None]:
    """Split "Energy L1 (Wh)" into "energy wh" and "phase". The latter is "tariff" or None too."""
    words = split_words(header)
    for component, pattern in _COMPONENTS.items():
        if pattern.search(words):
            base = pattern.sub("", words)
            if component == "tariff":
                base = re.sub(r"\b(\d|tariff?|tarief|tarifa)\b", "", base)
            return " ".join(base.split()), component
    return words, None


def find_unit(text: str) -> str | None:
    return next((unit for unit in UNITS if unit in tokenize_header(text)), None)


def is_other_quantity(tokens: frozenset[str]) -> bool:
    """Return whether `tokens` name feed-in, gas or the like, and not a site such as Solar Park."""
    return bool(tokens & OTHER_QUANTITY_TOKENS and not tokens & LOCATION_TOKENS)


def is_unrelated(header: str) -> bool:
    return bool(tokenize_header(header) & {"other", "person"})


def is_total_label(text: str) -> bool:
    return bool(_TOTAL_LABEL.fullmatch(split_words(text)))


def _split_compound(word: str) -> set[str]:
    """Return the tokens of `word` if it consists of known parts and linking s, e or n."""
    if word in _TOKEN_BY_WORD:
        return {_TOKEN_BY_WORD[word]}
    best: dict[int, list[str]] = {0: []}
    for start in range(len(word)):
        for end in range(start + 2, len(word) + 1) if start in best else ():
            part = word[start:end]
            if part in _TOKEN_BY_WORD and (len(part) > 2 or part in ("id", "nr", "wh", "kw", "at")):
                for stop in (end, end + 1) if word[end : end + 1] in ("s", "e", "n") else (end,):
                    if stop not in best or len(best[stop]) > len(best[start]) + 1:
                        best[stop] = [*best[start], _TOKEN_BY_WORD[part]]
    return set(best.get(len(word), ()))


@dataclass(frozen=True)
class RoleRule:
    role: str
    required: str  # space-separated tokens that must all be present; a|b means either
    allowed: str = ""  # additional tokens that incur no penalty
    forbidden: str = ""

    @lru_cache(maxsize=20_000)  # noqa: B019 (the rules are constants)
    def compute_match_penalty(self, tokens: frozenset[str]) -> int | None:
        """Return 0 for an exact match, 1 if `tokens` has extra tokens, and None for no match."""
        groups = [set(group.split("|")) for group in self.required.split()]
        excluded = {
            "other",
            *self.forbidden.split(),
            *(() if self.role == "energy" else ["person"]),
        }
        if tokens & excluded or not all(tokens & g for g in groups):
            return None
        return int(bool(tokens.difference(self.allowed.split(), *groups)))


_TIME_TOKENS = "time charge session interval utc h s ms"
_NON_TIME_TOKENS = "zone duration energy kwh wh meter value id name power idle"
_DURATION_TOKENS = "time duration charge session h min s ms"
_NON_DURATION_TOKENS = "created zone start end depart id kwh wh energy power"
_AMOUNT_TOKENS = "energy import kwh wh mwh charge session value interval"
_NON_AMOUNT_TOKENS = "start end id name time duration unit kw w mw idle"
_NON_LABEL_TOKENS = "time duration energy kwh wh kw start end session"

# Within a role, earlier rules take precedence. The cells must also have the role's type.
RULES = (
    RoleRule("start", "start", f"{_TIME_TOKENS} arrive", f"{_NON_TIME_TOKENS} end"),
    RoleRule("start", "arrive", f"{_TIME_TOKENS} charger", f"{_NON_TIME_TOKENS} end"),
    RoleRule(
        "start",
        "time|interval|h",
        _TIME_TOKENS,
        f"{_NON_TIME_TOKENS} end depart done created received",
    ),
    RoleRule("start", "created|received", _TIME_TOKENS, _NON_TIME_TOKENS),
    RoleRule("end", "end", f"{_TIME_TOKENS} depart arrive", f"{_NON_TIME_TOKENS} start"),
    RoleRule("end", "depart", _TIME_TOKENS, _NON_TIME_TOKENS),
    RoleRule("charge_start", "transfer start", f"{_TIME_TOKENS} energy", "end"),
    RoleRule("charge_end", "transfer end", f"{_TIME_TOKENS} energy", "start"),
    RoleRule("charge_end", "done", _TIME_TOKENS, _NON_TIME_TOKENS),
    RoleRule("zone", "zone", "start time utc", "end"),
    RoleRule("end_zone", "zone end", "time"),
    RoleRule("idle_time", "idle time|duration|h|min|s", _DURATION_TOKENS, _NON_DURATION_TOKENS),
    RoleRule(
        "charging_time",
        "charge time|duration|h|min|s",
        _DURATION_TOKENS,
        f"{_NON_DURATION_TOKENS} idle arrive",
    ),
    RoleRule("duration", "duration", f"{_DURATION_TOKENS} arrive", f"{_NON_DURATION_TOKENS} idle"),
    RoleRule(
        "duration", "time|h|min|s", f"{_DURATION_TOKENS} arrive", f"{_NON_DURATION_TOKENS} idle"
    ),
    RoleRule("meter_start", "start meter|value|kwh|wh|energy", f"{_AMOUNT_TOKENS} meter", "time"),
    RoleRule("meter_stop", "end meter|value|kwh|wh|energy", f"{_AMOUNT_TOKENS} meter", "time"),
    RoleRule("energy", "kwh|wh|mwh", _AMOUNT_TOKENS, f"{_NON_AMOUNT_TOKENS} meter"),
    RoleRule("energy", "energy", _AMOUNT_TOKENS, f"{_NON_AMOUNT_TOKENS} meter"),
    RoleRule("register", "meter", f"{_AMOUNT_TOKENS} charge", _NON_AMOUNT_TOKENS),
    RoleRule("power", "kw|w|mw", "power energy import charge value", "start end id"),
    RoleRule("power", "power", "charge value", "start end id"),
    RoleRule("value", "value", "", "start end id time"),
    RoleRule("unit", "unit", "energy value", "id name multiplier"),
    RoleRule("multiplier", "multiplier unit", "value"),
    RoleRule("site", "site name", "charge", f"{_NON_LABEL_TOKENS} charger connector"),
    RoleRule("site", "site", "charge", f"{_NON_LABEL_TOKENS} charger connector id address"),
    RoleRule("site", "site id", "charge", f"{_NON_LABEL_TOKENS} charger connector"),
    RoleRule("site", "address", "site station charge charger", _NON_LABEL_TOKENS),
    RoleRule("site", "station name", "charge", _NON_LABEL_TOKENS),
    RoleRule("site", "station", "charge id", f"{_NON_LABEL_TOKENS} connector"),
    RoleRule("charger", "charger id", "charge site station", f"{_NON_LABEL_TOKENS} connector"),
    RoleRule(
        "charger", "charger", "charge name site station", f"{_NON_LABEL_TOKENS} connector address"
    ),
    RoleRule("charger", "station", "charge name id", f"{_NON_LABEL_TOKENS} connector address"),
    RoleRule("charger", "meter id|name", "", _NON_LABEL_TOKENS),
    RoleRule("connector", "connector", "id charger site", _NON_LABEL_TOKENS),
    RoleRule("id", "session id", "charge arrive", "time sessions"),
    RoleRule("id", "session", "charge", "time duration energy kwh wh start end name"),
    RoleRule("id", "id", "charge", "? sessions site station charger connector meter address"),
)


@dataclass(frozen=True)
class FormatConvention:
    """The implicit columns, units and zone of a known export format. Headers are normalised."""

    required_headers: frozenset[str]
    columns: dict[str, str]
    unit: str | None = None
    duration_unit: str | None = None
    timezone: str | None = None


CONVENTIONS = (
    # OCPI sessions
    FormatConvention(frozenset({"startdatetime", "partyid"}), {}, timezone="UTC"),
    FormatConvention(frozenset({"startdatetime", "authmethod"}), {}, timezone="UTC"),
    # NEM12 is in Australian Eastern Standard Time all year.
    FormatConvention(
        frozenset({"nmi", "nmisuffix", "start"}), {"charger": "nmi"}, timezone="Etc/GMT-10"
    ),
    FormatConvention(  # OCPI charge detail records
        frozenset({"startdatetime", "totalenergy", "totaltime"}),
        {"id": "id", "country": "countrycode", "party": "partyid", "charger": "cdrlocationevseuid"},
        unit="kwh",
        duration_unit="h",
        timezone="UTC",
    ),
    FormatConvention(  # SteVe transactions
        frozenset({"transactionpk", "startvalue", "stopvalue"}),
        {"charger": "chargeboxid"},
        unit="wh",
        timezone="UTC",
    ),
    FormatConvention(frozenset({"measurand", "value"}), {"register": "value"}, unit="wh"),  # OCPP
    FormatConvention(
        frozenset({"startdatetime", "externallyended"}), {}, unit="kwh", timezone="UTC"
    ),
)

# Roles that are matched by the complete normalised header.
ROLE_BY_EXACT_HEADER = {
    "credit": "credit",
    "creditreferenceid": "credit_for",
    "voided": "voided",
    "isactive": "active",
    "measurand": "measurand",
    "phase": "phase",
    **dict.fromkeys(["state", "status", "sessionstatus", "statut", "estado", "stato"], "status"),
}


def normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", header).casefold())
