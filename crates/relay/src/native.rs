//! A queue through `mqrt.dll`.

#![allow(unsafe_code)]

use std::ptr::null_mut;

use windows_sys::Win32::System::Com::StructuredStorage::{
    CAUB, PROPVARIANT, PROPVARIANT_0, PROPVARIANT_0_0, PROPVARIANT_0_0_0 as Content,
};
use windows_sys::Win32::System::MessageQueuing as mq;
use windows_sys::Win32::System::Variant::{
    VARENUM, VT_LPWSTR, VT_UI1, VT_UI2, VT_UI4, VT_UI8, VT_VECTOR,
};

use crate::{Message, Queue};

/// No message is larger, so neither its body nor its extension is ever cut.
const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// Room for any label or format name.
const TEXT_UNITS: usize = 4096;
const PEEK_TIMEOUT_MS: u32 = 30_000;

pub struct NativeQueue {
    handle: isize,
    name: String,
    body: Vec<u8>,
    extension: Vec<u8>,
}

impl NativeQueue {
    /// Opens it as its only reader, since another could take a message that is being posted.
    pub fn open(format_name: &str) -> Result<Self, String> {
        let wide: Vec<u16> = format_name.encode_utf16().chain([0]).collect();
        let (access, share) = (mq::MQ_RECEIVE_ACCESS as u32, mq::MQ_DENY_RECEIVE_SHARE as u32);
        let mut handle = 0;
        // SAFETY: the name ends in a zero, and both pointers outlive the call.
        let status = unsafe { mq::MQOpenQueue(wide.as_ptr(), access, share, &mut handle) };
        check(status, "open", format_name)?;
        let (body, extension) = (vec![0; MAX_MESSAGE_BYTES], vec![0; MAX_MESSAGE_BYTES]);
        Ok(Self { handle, name: format_name.to_owned(), body, extension })
    }
}

impl Queue for NativeQueue {
    fn peek(&mut self) -> Result<Option<Message>, String> {
        let (mut id, mut correlation_id) = ([0; 20], [0; 20]);
        let (mut label, mut reply_to) = ([0; TEXT_UNITS], [0; TEXT_UNITS]);
        let wanted = [
            (mq::PROPID_M_LOOKUPID, variant(VT_UI8, Content::default())),
            (mq::PROPID_M_CLASS, variant(VT_UI2, Content::default())),
            (mq::PROPID_M_PRIORITY, variant(VT_UI1, Content::default())),
            (mq::PROPID_M_APPSPECIFIC, number(0)),
            (mq::PROPID_M_BODY_TYPE, number(0)),
            (mq::PROPID_M_SENTTIME, number(0)),
            (mq::PROPID_M_BODY_SIZE, number(0)),
            (mq::PROPID_M_EXTENSION_LEN, number(0)),
            (mq::PROPID_M_LABEL_LEN, number(mq::MQ_MAX_MSG_LABEL_LEN as u32 + 1)),
            (mq::PROPID_M_RESP_FORMAT_NAME_LEN, number(TEXT_UNITS as u32)),
            (mq::PROPID_M_MSGID, bytes(&mut id)),
            (mq::PROPID_M_CORRELATIONID, bytes(&mut correlation_id)),
            (mq::PROPID_M_BODY, bytes(&mut self.body)),
            (mq::PROPID_M_EXTENSION, bytes(&mut self.extension)),
            (mq::PROPID_M_LABEL, text(&mut label)),
            (mq::PROPID_M_RESP_FORMAT_NAME, text(&mut reply_to)),
        ];
        let (mut names, mut values) = (wanted.map(|it| it.0), wanted.map(|it| it.1));
        let mut properties = mq::MQMSGPROPS {
            cProp: names.len() as u32,
            aPropID: names.as_mut_ptr(),
            aPropVar: values.as_mut_ptr(),
            aStatus: null_mut(),
        };
        let (action, wait) = (mq::MQ_ACTION_PEEK_CURRENT, PEEK_TIMEOUT_MS);
        // SAFETY: the call is synchronous, and each buffer is alive and as long as is declared.
        let status = unsafe {
            let (overlapped, cursor, transaction) = (null_mut(), null_mut(), null_mut());
            let (queue, props) = (self.handle, &mut properties);
            mq::MQReceiveMessage(queue, wait, action, props, overlapped, None, cursor, transaction)
        };
        if status == mq::MQ_ERROR_IO_TIMEOUT {
            return Ok(None);
        }
        check(status, "peek at", &self.name)?;
        // SAFETY: each value is read as the type that it was asked for in.
        Ok(Some(unsafe {
            let [
                lookup_id,
                class,
                priority,
                app,
                body_type,
                sent_at,
                body_size,
                extension_size,
                ..,
            ] = values.map(|value| value.Anonymous.Anonymous.Anonymous);
            Message {
                lookup_id: lookup_id.uhVal,
                id,
                correlation_id,
                label: until_zero(&label),
                reply_to: until_zero(&reply_to),
                class: class.uiVal,
                priority: priority.bVal,
                app_specific: app.ulVal,
                body_type: body_type.ulVal,
                sent_at_unix_s: sent_at.ulVal,
                extension: filled(&self.extension, extension_size.ulVal)?,
                body: filled(&self.body, body_size.ulVal)?,
            }
        }))
    }

    fn remove(&mut self, lookup_id: u64) -> Result<(), String> {
        let (queue, action) = (self.handle, mq::MQ_LOOKUP_RECEIVE_CURRENT);
        // SAFETY: the handle is open, and every pointer may be null.
        let status = unsafe {
            let (props, overlapped, transaction) = (null_mut(), null_mut(), null_mut());
            mq::MQReceiveMessageByLookupId(
                queue,
                lookup_id,
                action,
                props,
                overlapped,
                None,
                transaction,
            )
        };
        match status {
            mq::MQ_ERROR_MESSAGE_NOT_FOUND => Ok(()),
            status => check(status, "remove a message from", &self.name),
        }
    }
}

impl Drop for NativeQueue {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and is not used again.
        unsafe { mq::MQCloseQueue(self.handle) };
    }
}

fn variant(vt: VARENUM, content: Content) -> PROPVARIANT {
    let typed = PROPVARIANT_0_0 { vt, Anonymous: content, ..Default::default() };
    PROPVARIANT { Anonymous: PROPVARIANT_0 { Anonymous: typed } }
}

fn number(value: u32) -> PROPVARIANT {
    variant(VT_UI4, Content { ulVal: value })
}

fn bytes(buffer: &mut [u8]) -> PROPVARIANT {
    let caub = CAUB { cElems: buffer.len() as u32, pElems: buffer.as_mut_ptr() };
    variant(VT_VECTOR | VT_UI1, Content { caub })
}

fn text(buffer: &mut [u16]) -> PROPVARIANT {
    variant(VT_LPWSTR, Content { pwszVal: buffer.as_mut_ptr() })
}

fn until_zero(units: &[u16]) -> String {
    String::from_utf16_lossy(units.split(|unit| *unit == 0).next().unwrap_or_default())
}

fn filled(buffer: &[u8], size_bytes: u32) -> Result<Vec<u8>, String> {
    let filled = buffer.get(..size_bytes as usize).map(<[u8]>::to_vec);
    filled.ok_or_else(|| format!("MSMQ gave {size_bytes} bytes, which is over its own limit"))
}

fn check(status: i32, action: &str, queue: &str) -> Result<(), String> {
    let remedy = match status {
        0.. => return Ok(()),
        mq::MQ_ERROR_QUEUE_NOT_FOUND => ": it does not exist",
        mq::MQ_ERROR_ACCESS_DENIED => ": let this account peek and receive",
        mq::MQ_ERROR_SHARING_VIOLATION => ": stop its other reader",
        mq::MQ_ERROR_SERVICE_NOT_AVAILABLE => ": start the Message Queuing service",
        mq::MQ_ERROR_ILLEGAL_FORMATNAME => r": write its name like DIRECT=OS:.\private$\orders",
        _ => "",
    };
    Err(format!("cannot {action} the queue {queue} (MSMQ error {status:#010X}){remedy}"))
}
