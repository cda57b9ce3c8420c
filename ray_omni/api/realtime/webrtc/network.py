"""Which addresses a WebRTC call listens on and sends to.

By default aiortc asks Google's STUN server, listens on every interface, looks up mDNS names, and sends to any address
that an offer names. None of that happens here.
"""

import os
from typing import Any

from aiortc import RTCConfiguration, RTCIceServer, RTCPeerConnection
from aiortc.sdp import SessionDescription

from ray_omni.common.decoding import decode_text
from ray_omni.common.errors import BadRequest, Unavailable
from ray_omni.config import WebRtcSettings
from ray_omni.media.fetch import is_public

_MAX_OFFER_BYTES = 64 * 2**10
_MAX_CANDIDATES = 16


def peer_connection(settings: WebRtcSettings) -> RTCPeerConnection:
    credential = os.environ.get("RAY_OMNI_TURN_CREDENTIAL", "").strip()
    servers = [RTCIceServer(server.url, server.username, credential) for server in settings.ice_servers]
    return RTCPeerConnection(RTCConfiguration(iceServers=servers))


def screened_offer(offer: bytes, settings: WebRtcSettings) -> str:
    """The offer, without the candidates that we must not send to.

    A server that callers can reach needs none. It answers at the address that a caller's checks come from, and those
    carry the call's password. Only a server behind a NAT must send first, and then only to public addresses.
    """
    description = _parsed(offer)
    kinds = sorted(media.kind for media in description.media)
    if kinds != ["application", "audio"]:
        raise BadRequest("sdp: the offer must have one audio track and a data channel, and nothing else.", "sdp")
    if not any(codec.name.lower() == "opus" for media in description.media for codec in media.rtp.codecs):
        raise BadRequest("sdp: the offer must have Opus among its codecs.", "sdp")
    for media in description.media:
        usable = [candidate for candidate in media.ice_candidates if _is_public_address(candidate.ip)]
        media.ice_candidates = usable[:_MAX_CANDIDATES] if settings.ice_servers else []
        # Otherwise aiortc would give up once these have failed, and not wait for the caller's checks.
        media.ice_candidates_complete = False
    return str(description)


def listen_only_on(peer: RTCPeerConnection, address: str) -> None:
    """Call it between the offer and the answer. aiortc has no public way to choose an address."""
    parts: list[Any] = [peer.sctp, *(transceiver.sender for transceiver in peer.getTransceivers())]
    for connection in {part.transport.transport.iceGatherer._connection for part in parts}:

        def gather(component: int, addresses: list[str], gather_on: Any = connection.get_component_candidates) -> Any:
            return gather_on(component, [address])

        connection.get_component_candidates = gather


def public_answer(answer: str, settings: WebRtcSettings) -> str:
    description = SessionDescription.parse(answer)
    for media in description.media:
        if not media.ice_candidates:
            raise Unavailable("The server could not open a UDP port for the call (webrtc.bind_address).")
        if settings.public_address:
            media.host = str(settings.public_address)
            for candidate in media.ice_candidates:
                if candidate.type == "host":
                    candidate.ip = media.host
    return str(description)


def _parsed(offer: bytes) -> SessionDescription:
    if len(offer) > _MAX_OFFER_BYTES:
        raise BadRequest(f"sdp: the offer is over {_MAX_OFFER_BYTES:,} bytes.", "sdp")
    try:
        return SessionDescription.parse(decode_text(offer))
    except Exception:  # The parser raises many kinds, assertions too.
        raise BadRequest("sdp: this is not an SDP offer.", "sdp") from None


def _is_public_address(text: str) -> bool:
    try:
        return is_public(text)
    except ValueError:  # It is a name, which could lead anywhere.
        return False
