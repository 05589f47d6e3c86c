"""A sample is tensors by name, and each has a kind. A kind is one file here, or a `Field` subclass of the user's."""

from gan_ddp.data.fields.array import Array
from gan_ddp.data.fields.audio import Audio, Mels
from gan_ddp.data.fields.field import Field, Frame, Sound
from gan_ddp.data.fields.image import Bands, Image
from gan_ddp.data.fields.label import Label
from gan_ddp.data.fields.vector import Vector
from gan_ddp.data.limits import UnusableFile

__all__ = ["Array", "Audio", "Bands", "Field", "Frame", "Image", "Label", "Mels", "Sound", "UnusableFile", "Vector"]
