"""A sample is tensors by name, and each has a kind. A kind is one file here, or a `Field` subclass of the user's."""

from gan_ddp.data.fields.array import Array
from gan_ddp.data.fields.field import Field, Frame
from gan_ddp.data.fields.image import Bands, Image
from gan_ddp.data.fields.label import Label
from gan_ddp.data.limits import UnusableFile

__all__ = ["Array", "Bands", "Field", "Frame", "Image", "Label", "UnusableFile"]
