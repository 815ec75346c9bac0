"""The coordinate reference system of a LAS file, from its WKT record or its GeoTIFF keys."""

import functools
from typing import Any

from pointnet_tf.errors import import_extra

PROJECTION_USER_ID = "LASF_Projection"
WKT_RECORD_ID = 2112

# GeoTIFF keys and values.
_MODEL_TYPE = 1024
_GEOGRAPHIC_CRS = 2048
_PROJECTED_CRS = 3072
_LINEAR_UNIT = 3076
_VERTICAL_CRS = 4096
_VERTICAL_UNIT = 4099
_GEOGRAPHIC_MODEL = 2


def list_projection_records(header: Any) -> list[Any]:
    """Return the VLRs and EVLRs of a `laspy` header that describe its coordinate system."""
    return [record for record in [*header.vlrs, *(header.evlrs or ())] if record.user_id == PROJECTION_USER_ID]


def describe_units(header: Any) -> dict[str, Any]:
    """Return the `Cloud` attributes `meters_per_unit` or `is_geographic`, as far as a `laspy` header states them."""
    keys = _get_geotiff_keys(header)
    crs = _parse_wkt(header)
    if crs is not None and (header.global_encoding.wkt or not keys):
        is_geographic = crs.is_geographic
        units = [axis.unit_conversion_factor for axis in crs.axis_info]
        horizontal_unit = units[0] if len(units) > 1 else None
        vertical_unit = units[2] if len(units) > 2 else None
    else:
        is_geographic = keys.get(_MODEL_TYPE) == _GEOGRAPHIC_MODEL and _PROJECTED_CRS not in keys
        is_geographic |= _GEOGRAPHIC_CRS in keys and not keys.keys() & {_MODEL_TYPE, _PROJECTED_CRS, _LINEAR_UNIT}
        projected_crs = _find_epsg_crs(keys.get(_PROJECTED_CRS))
        is_geographic |= projected_crs is not None and projected_crs.is_geographic
        horizontal_unit = _get_unit(keys, _LINEAR_UNIT, _PROJECTED_CRS)
        vertical_unit = _get_unit(keys, _VERTICAL_UNIT, _VERTICAL_CRS)
    if is_geographic:
        return {"is_geographic": True}
    if not horizontal_unit:
        return {}
    return {"meters_per_unit": (horizontal_unit, horizontal_unit, vertical_unit or horizontal_unit)}


def create_wkt(header: Any) -> str | None:
    """Return the coordinate system of a `laspy` header as WKT, or None if it has none or only a user-defined one."""
    keys = _get_geotiff_keys(header)
    crs = _parse_wkt(header)
    if crs is not None and (header.global_encoding.wkt or not keys):
        return _get_wkt_text(header)
    is_projected = _PROJECTED_CRS in keys or keys.get(_MODEL_TYPE, _GEOGRAPHIC_MODEL) != _GEOGRAPHIC_MODEL
    horizontal_crs = _find_epsg_crs(keys.get(_PROJECTED_CRS if is_projected else _GEOGRAPHIC_CRS))
    if horizontal_crs is None:
        return _get_wkt_text(header) if crs is not None else None
    horizontal_crs = _replace_unit(horizontal_crs, keys.get(_LINEAR_UNIT)) if is_projected else horizontal_crs
    vertical_crs = _find_epsg_crs(keys.get(_VERTICAL_CRS))
    pyproj = import_extra("pyproj", "lidar")
    if vertical_crs is None or not vertical_crs.is_vertical:
        if not _find_linear_unit(keys.get(_VERTICAL_UNIT)):
            return horizontal_crs.to_wkt("WKT1_GDAL")
        vertical_crs = pyproj.CRS('VERT_CS["unknown",VERT_DATUM["unknown",2005],UNIT["metre",1],AXIS["Up",UP]]')
    components = [horizontal_crs, _replace_unit(vertical_crs, keys.get(_VERTICAL_UNIT))]
    return pyproj.crs.CompoundCRS(" + ".join(crs.name for crs in components), components).to_wkt("WKT1_GDAL")


def has_geotiff_crs(header: Any) -> bool:
    """Return whether the GeoTIFF keys of a `laspy` header state a coordinate system or a unit."""
    return bool(_get_geotiff_keys(header).keys() & {_GEOGRAPHIC_CRS, _PROJECTED_CRS, _LINEAR_UNIT})


def _get_geotiff_keys(header: Any) -> dict[int, int]:
    keys = [key for record in list_projection_records(header) for key in getattr(record, "geo_keys", ())]
    return {key.id: key.value_offset for key in keys if key.tiff_tag_location == 0 and key.value_offset}


def _get_wkt_text(header: Any) -> str | None:
    records = [record for record in list_projection_records(header) if record.record_id == WKT_RECORD_ID]
    return records[0].record_data_bytes().rstrip(b"\0").decode(errors="backslashreplace") if records else None


def _parse_wkt(header: Any) -> Any:
    text = _get_wkt_text(header)
    return _create_crs(text) if text else None


def _find_epsg_crs(code: int | None) -> Any:
    return _create_crs(f"EPSG:{code}") if code else None


@functools.lru_cache(maxsize=64)
def _create_crs(definition: str) -> Any:
    """Return the `pyproj.CRS` of `definition`, or None if it is invalid. The tiles of a survey share one."""
    pyproj = import_extra("pyproj", "lidar")
    try:
        return pyproj.CRS(definition)
    except pyproj.exceptions.CRSError:
        return None


@functools.cache
def _find_linear_unit(code: int | None) -> Any:
    if not code:
        return None
    units = import_extra("pyproj", "lidar").database.get_units_map("EPSG", "linear")
    return next((unit for unit in units.values() if unit.code == str(code)), None)


def _get_unit(keys: dict[int, int], unit_key: int, crs_key: int) -> float | None:
    """Return the meters per unit. A unit key overrides the unit of the EPSG coordinate system."""
    if unit := _find_linear_unit(keys.get(unit_key)):
        return unit.conv_factor
    crs = _find_epsg_crs(keys.get(crs_key))
    return crs.axis_info[0].unit_conversion_factor if crs is not None and not crs.is_geographic else None


def _replace_unit(crs: Any, unit_code: int | None) -> Any:
    unit = _find_linear_unit(unit_code)
    if not unit or abs(unit.conv_factor / crs.axis_info[0].unit_conversion_factor - 1) < 1e-9:
        return crs
    definition = crs.to_json_dict()
    definition.pop("id", None)
    for axis in definition["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit.name, "conversion_factor": unit.conv_factor}
    return crs.from_json_dict(definition)
