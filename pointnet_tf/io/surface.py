"""Sampling points on the surface of a mesh."""

import numpy as np

from pointnet_tf.card import NORMALS
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud


def sample_surface(cloud: Cloud, point_count: int) -> Cloud:
    """Return `point_count` points sampled by area on a mesh, with a fixed seed.

    Each point has its face's normal, and the other fields of the nearest corner of that face.
    """
    import trimesh

    assert cloud.faces is not None
    faces = cloud.faces
    is_valid = cloud.get_valid_mask()
    if not is_valid.all():
        faces = faces[is_valid[faces].all(1)]
    mesh = trimesh.Trimesh(cloud.xyz, faces, process=False)
    if not mesh.area > 0:
        raise UserError(f"{cloud.source} has no surface: every face has zero area, or a NaN or infinite vertex")
    xyz, face_indices = trimesh.sample.sample_surface(mesh, point_count, seed=0)
    corners = faces[face_indices]
    nearest_corners = np.linalg.norm(cloud.xyz[corners] - xyz[:, None], axis=2).argmin(1)
    samples = cloud.select(corners[np.arange(point_count), nearest_corners])
    normals = mesh.triangles_cross[face_indices]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    return samples.replace(xyz=np.asarray(xyz), fields={**samples.fields, **dict(zip(NORMALS, normals.T, strict=True))})
