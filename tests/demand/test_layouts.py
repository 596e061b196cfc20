"""One session, 12.5 kWh on 14 June 2024 from 10:00 to 12:00 in Paris, in many layouts."""

import json

import numpy as np
import pytest

LAYOUTS = {
    "chargepoint": (
        "Station Name,MAC Address,Org Name,Start Date,Start Time Zone,End Date,End Time Zone,"
        "Transaction Date (Pacific Time),Total Duration (hh:mm:ss),Charging Time (hh:mm:ss),"
        "Energy (kWh),GHG Savings (kg),Port Type,Port Number,EVSE ID,Address 1,Fee,Ended By,"
        "Plug In Event Id,Driver Postal Code,User ID",
        "CITY / A1,00:0D,City,6/14/2024 1:00,PDT,6/14/2024 9:00,PDT,6/14/2024 9:01,8:00:00,2:00:00,"
        "12.5,5.2,Level 2,2,77,Depot,0,Customer,3,94124,3284",
    ),
    "perth": (
        "_id,CP ID,Connector,Start Date,Start Time,End Date,End Time,Total kWh,Site,Model",
        "1,50994,1,2024-06-14T00:00:00,10:00,2024-06-14T00:00:00,12:00,12.5,Depot,APT",
    ),
    "chargeplace": (
        "SDR ID,Site,CP ID,Connector Type,Consum(kWh),Duration,Start,End,Postcode",
        "9,Depot,51,rapid,12.5,02:00:00,14/06/2024 10:00,14/06/2024 12:00,DD1",
    ),
    "uk-transport": (
        "ChargingEvent,CPID,StartDate,StartTime,EndDate,EndTime,Energy,PluginDuration",
        "16,AN11,2024-06-14,10:00:00,2024-06-14,12:00:00,12.5,2",
    ),
    "elaad": (
        "TransactionId,ChargePoint,Connector,UTCTransactionStart,UTCTransactionStop,StartCard,"
        "ConnectedTime,ChargeTime,TotalEnergy,MaxPower",
        "3261657,e62c,1,2024-06-14 08:00:00,2024-06-14 16:00:00,0c24,8,2,12.5,9.8",
    ),
    "norway-garages": (
        "session_ID;Garage_ID;User_ID;User_type;Shared_ID;Start_plugin;Start_plugin_hour;"
        "End_plugout;End_plugout_hour;El_kWh;Duration_hours;month_plugin;Duration_category",
        "1;Depot;A-4;Private;NA;14.06.2024 10:00;10;14.06.2024 12:00;12;12,5;2;Jun;Less than 3 h",
    ),
    "norway-locations": (
        "location;user_id;session_id;plugin_time;plugout_time;connection_time;energy_session",
        "Depot;U1;1;2024-06-14 10:00:00;2024-06-14 12:00:00;2,0;12,5",
    ),
    "steve": (
        "transaction_pk,charge_box_id,connector_id,id_tag,start_timestamp,start_value,"
        "stop_timestamp,stop_value,stop_reason",
        "7,CB1,1,TAG,2024-06-14T08:00:00.000,1000,2024-06-14T10:00:00.000,13500,Local",
    ),
    "monta": (
        "id,chargePointId,cablePluggedInAt,startedAt,stoppedAt,fullyChargedAt,state,consumedKwh,"
        "startMeterKwh,endMeterKwh,kwhLimit,createdAt",
        "5,8,2024-06-14T07:00:00Z,2024-06-14T08:00:00Z,2024-06-14T15:00:00Z,2024-06-14T10:00:00Z,"
        "completed,12.5,100,112.5,60,2024-06-14T07:00:00Z",
    ),
    "zaptec": (
        "Id,ChargerId,DeviceId,StartDateTime,EndDateTime,Energy,ExternallyEnded,UserFullName",
        "a1,c1,ZAP1,2024-06-14T08:00:00.123,2024-06-14T10:00:00.456,12.5,False,X",
    ),
    "easee": (
        "id,carConnected,carDisconnected,kiloWattHours,pricePerKwhExcludingVat",
        "4,2024-06-14T08:00:00Z,2024-06-14T10:00:00Z,12.5,0.3",
    ),
    "citrine": (
        "transactionId,evseId,connectorId,isActive,startTime,endTime,meterStart,totalKwh,"
        "timeSpentCharging,stoppedReason",
        "t1,1,1,false,2024-06-14T08:00:00Z,2024-06-14T14:00:00Z,100,12.5,7200,Local",
    ),
    "german": (
        "Standort;Ladepunkt;RFID-Karte;Ladebeginn;Ladeende;Ladedauer;Energiemenge [kWh];Kosten",
        "Depot;LP1;AB;14.06.24, 10:00 Uhr;14.06.24, 12:00 Uhr;2h 0m;12,5;4,10 €",
    ),
    "german-meter": (
        "Datum;Startzeit;Endzeit;Zählerstand Beginn (Wh);Zählerstand Ende (Wh)",
        "14.06.2024;10:00;12:00;1.100.000;1.112.500",
    ),
    "french": (
        "Nom de la station;ID PDC;Date de début;Date de fin;Durée (min);Énergie délivrée (Wh)",
        "Depot;FR*1;14 juin 2024 10h00;14 juin 2024 12h00;120;12 500",
    ),
    "dutch": (
        "Locatie;Laadpaal;Laadpas;Starttijd;Eindtijd;Verbruik (kWh)",
        "Depot;P1;NL-1;14-6-2024 10:00;14-6-2024 12:00;12,5",
    ),
    "spanish": (
        "Ubicación;Fecha de inicio;Hora de inicio;Duración;Energía consumida (kWh);Importe",
        "Depot;14/06/2024;10:00;2:00;12,5;3,2",
    ),
    "italian": (
        "Stazione;Data inizio;Data fine;Energia erogata (kWh)",
        "Depot;14/06/2024 10.00;14/06/2024 12.00;12,5",
    ),
    "portuguese": (
        "Estação;Início;Fim;Energia (kWh)",
        "Depot;14 de junho de 2024 10:00;14 de junho de 2024 12:00;12,5",
    ),
    "swedish": (
        "Anläggning;Laddare;Starttid;Sluttid;Förbrukning (kWh)",
        "Depot;L1;2024-06-14 10:00;2024-06-14 12:00;12,5",
    ),
    "danish": (
        "Lokation;Starttidspunkt;Sluttidspunkt;Forbrug",
        "Depot;14-06-2024 10.00.00;14-06-2024 12.00.00;12,5 kWh",
    ),
    "finnish": (
        "Sijainti;Aloitusaika;Lopetusaika;Energia (kWh)",
        "Depot;14.6.2024 klo 10.00;14.6.2024 klo 12.00;12,5",
    ),
    "polish": (
        "Lokalizacja;Data rozpoczęcia;Data zakończenia;Zużycie energii [kWh]",
        "Depot;14.06.2024 10:00;14.06.2024 12:00;12,5",
    ),
    "american": (
        "Site Name,Session Start,Session End,kWh Requested,kWh Delivered,Solar kWh",
        'Depot,"Jun 14, 2024 10:00 AM","Jun 14, 2024 12:00 PM",40,12.5,3',
    ),
    "unix": ("site,start,end,wh", "Depot,1718352000000,1718359200000,12500"),
    "end-and-duration": ("site,stop time,duration_s,kwh", "Depot,2024-06-14 12:00,7200,12.5"),
    "both-units": (
        "start,end,Energy (Wh),Energy (kWh)",
        "2024-06-14 10:00,2024-06-14 12:00,12500,12.5",
    ),
    "local-and-utc": (
        "Start (local),Start (UTC),End (local),End (UTC),kWh",
        "2024-06-14 10:00,2024-06-14 08:00,2024-06-14 12:00,2024-06-14 10:00,12.5",
    ),
    "dates-without-roles": (
        "Site,Date,Start,End,kWh",
        "Depot,2024-06-14,10:00,12:00,12.5",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_needs_no_options(read_contents, get_kwh_between, name):
    text = "\n".join(LAYOUTS[name]) + "\n"

    (series,) = read_contents(text, timezone="Europe/Paris", minutes=60).series.values()

    assert series.site_id == ("Depot" if "Depot" in text else "site")
    assert get_kwh_between(series, "2024-06-14T08:00Z", "2024-06-14T10:00Z") == pytest.approx(
        [6.25, 6.25]
    )
    assert np.nansum(series.kwh) == pytest.approx(12.5)


SESSION = {"startedAt": "2024-06-14T08:00Z", "stoppedAt": "2024-06-14T10:00Z", "kwh": 12.5}


@pytest.mark.parametrize(
    "document",
    [
        SESSION,
        [SESSION],
        {"result": {"items": [SESSION], "links": [{"a": 1}, {"a": 2}]}},
        {"start": "2024-06-01T00:00Z", "total_kwh": 99, "sessions": [SESSION]},
        [{"site": "Depot", "sessions": [SESSION]}, {"site": "Mall", "sessions": []}],
        [SESSION | {"samples": [{"timestamp": "2024-06-14T08:00Z", "kwh": 1}]}],
        {key: [value] for key, value in SESSION.items()},
    ],
)
def test_sessions_are_found_inside_json_envelopes(read_contents, document):
    dataset = read_contents(json.dumps(document))

    assert (dataset.row_count, dataset.accepted.kwh) == (1, 12.5)


def test_driver_identifiers_are_not_retained(read_contents):
    dataset = read_contents(
        "User ID,Card number,Customer address,start,end,kwh\n"
        "SECRET1,SECRET2,SECRET3,2024-06-14 10:00,2024-06-14 12:00,5\n"
    )

    assert dataset.accepted.kwh == 5
    assert "SECRET" not in dataset.records.write_csv() + repr(dataset.notes)


def test_explicit_columns_resolve_unknown_headers(read_contents):
    dataset = read_contents(
        "Πού,Από,Έως,Πόσο\nΑθήνα,2024-06-14 10:00,2024-06-14 12:00,5000\n",
        columns={"site": "Πού", "start": "Από", "end": "Έως", "wh": "Πόσο"},
    )

    assert (dataset.site_ids, dataset.accepted.kwh) == (["Αθήνα"], 5)


def test_empty_header_disables_a_role(read_contents):
    text = "site,start,kwh\nA,2024-06-14 10:07,5\nB,2024-06-14 11:21,1\n"

    assert read_contents(text, columns={"site": ""}).site_ids == ["site"]
